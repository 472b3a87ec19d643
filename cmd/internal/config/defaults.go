package config

// Defaults is the configuration of a node that serves nothing yet.
func Defaults(host Host) *Config {
	d := decoder{host: host}
	return &Config{Node: d.node(nil), Limits: host.Limits}
}
