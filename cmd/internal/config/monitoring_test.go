package config

import "testing"

func TestMetricsAddresses(t *testing.T) {
	for given, want := range map[string]string{
		"127.0.0.1:9470": "127.0.0.1:9470", "localhost:9470": "127.0.0.1:9470", "[::1]:9470": "[::1]:9470",
		":9470": ":9470", "*:9470": ":9470",
		"9470": "", "": "", "127.0.0.1:0": "", "http://127.0.0.1:9470": "", "example.org:9470": "",
	} {
		if got, err := parseMetrics(given); (err != nil) != (want == "") || err == nil && got != want {
			t.Errorf("%q gave %q and %v, want %q", given, got, err, want)
		}
	}
}
