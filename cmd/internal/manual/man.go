package manual

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"
)

// roff keeps text from being read as requests or escapes.
func roff(s string) string {
	return `\&` + strings.NewReplacer(`\`, `\e`, "-", `\-`, "\n", "\n"+`\&`).Replace(s)
}

// Man is the manual page, in roff.
func Man(app *cli.App, version string) string {
	var b strings.Builder
	fmt.Fprintf(&b, ".TH WEIR 8 \"\" \"%s\"\n.nh\n.ad l\n.SH NAME\nweir \\- %s\n", roff("weir "+version), app.Usage)
	fmt.Fprintf(&b, ".SH SYNOPSIS\n%s\n%s.SH COMMANDS\n", roff(app.UsageText), manDescription)
	for _, c := range commands(app) {
		if len(c.Subcommands) > 0 {
			continue
		}
		fmt.Fprintf(&b, ".SS \"%s\"\n", roff(strings.TrimSpace(c.path+" "+c.ArgsUsage)))
		fmt.Fprintln(&b, roff(strings.ToUpper(c.Usage[:1])+c.Usage[1:]+"."))
		if c.Description != "" {
			fmt.Fprintln(&b, roff(c.Description))
		}
		if c.UsageText != "" {
			fmt.Fprintf(&b, ".PP\n.nf\n%s\n.fi\n", roff(c.UsageText))
		}
		for _, f := range c.flags {
			usage := f.usage
			if f.fallback != "" && f.fallback != "none" {
				usage += " (default: " + f.fallback + ")"
			}
			for _, name := range f.env {
				usage += "; also $" + name
			}
			fmt.Fprintf(&b, ".TP\n\\fB%s\\fP \\fI%s\\fP\n%s\n", roff(strings.Join(f.names, ", ")), roff(f.value), roff(usage))
		}
	}
	return b.String() + manEnd
}

const manDescription = `.SH DESCRIPTION
weir balances UDP flows over pools of backends, and terminates WireGuard.
.B weir run
is the daemon; most other commands talk to it through its control socket.
Flags may come before or after arguments, and every command is safe to repeat.
`

const manEnd = `.SH EXIT STATUS
0 for success, 1 for failure, 2 for bad usage.
.SH FILES
.TP
.I /etc/weir/weir.toml
The configuration that weir.service runs.
.TP
.I /run/weir/NAME/control.sock
The control socket of instance NAME.
.TP
.I /var/lib/weir/NAME
Its saved state.
.TP
.I /sys/fs/bpf/weir/NAME
Its pinned BPF maps.
.SH SEE ALSO
.BR wg (8),
.BR wg\-quick (8),
and the pages and examples in
.IR /usr/share/doc/weir .
`
