package manual

import (
	"fmt"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/text"
)

// Each script first finds the command so far: the words that extend its path
// to one that exists. They never run weir.

// paths is every command's path, quoted.
func paths(all []command, separator string) string {
	var quoted []string
	for _, c := range all[1:] {
		quoted = append(quoted, text.Shell(c.path))
	}
	return strings.Join(quoted, separator)
}

// valueCases are the arms of a case on "COMMAND PREVIOUS-WORD", for the flags
// that take a value.
func valueCases(all []command, files string, offer func(words []string) string) string {
	var b strings.Builder
	for _, c := range all {
		for _, f := range c.flags {
			if f.value == "" {
				continue
			}
			action := ":"
			if isPath(f.value) {
				action = files
			} else if words := f.choices(); words != nil {
				action = offer(words)
			}
			for _, name := range f.names {
				fmt.Fprintf(&b, "\t%s) %s; return ;;\n", text.Shell(c.path+" "+name), action)
			}
		}
	}
	return b.String()
}

// Bash is the completion script for bash.
func Bash(app *cli.App) string {
	all := commands(app)
	const files = "compopt -o default 2>/dev/null"
	offer := func(words []string) string {
		return fmt.Sprintf(`mapfile -t COMPREPLY < <(compgen -W %s -- "$2")`, text.Shell(strings.Join(words, " ")))
	}
	var cases strings.Builder
	for _, c := range all {
		flags, words := []string{"--help"}, c.choices()
		for _, f := range c.flags {
			flags = append(flags, f.names[0])
		}
		for _, sub := range c.VisibleCommands() {
			words = append(words, sub.Name)
		}
		fmt.Fprintf(&cases, "\t%s*) %s ;;\n", text.Shell(c.path+":-"), offer(flags))
		if isPath(c.ArgsUsage) {
			fmt.Fprintf(&cases, "\t%s*) %s ;;\n", text.Shell(c.path+":"), files)
		} else if words != nil {
			fmt.Fprintf(&cases, "\t%s*) %s ;;\n", text.Shell(c.path+":"), offer(words))
		}
	}
	return fmt.Sprintf(`_weir() {
	local at=weir word
	COMPREPLY=()
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		case "$at $word" in %s) at+=" $word" ;; esac
	done
	case "$at $3" in
%s	esac
	case "$at:$2" in
%s	esac
}
complete -F _weir weir
`, paths(all, "|"), valueCases(all, files, offer), &cases)
}

// Zsh is the completion script for zsh. It may be autoloaded or sourced.
func Zsh(app *cli.App) string {
	all := commands(app)
	var cases strings.Builder
	for _, c := range all {
		flags, words := []string{"--help:show help"}, c.choices()
		for _, f := range c.flags {
			flags = append(flags, f.names[0]+":"+f.usage)
		}
		for _, sub := range c.VisibleCommands() {
			words = append(words, sub.Name+":"+sub.Usage)
		}
		fmt.Fprintf(&cases, "\t%s*) offers=(%s) ;;\n", text.Shell(c.path+":-"), text.Shell(flags...))
		if isPath(c.ArgsUsage) {
			fmt.Fprintf(&cases, "\t%s*) _files; return ;;\n", text.Shell(c.path+":"))
		} else if words != nil {
			fmt.Fprintf(&cases, "\t%s*) offers=(%s) ;;\n", text.Shell(c.path+":"), text.Shell(words...))
		}
	}
	return fmt.Sprintf(`#compdef weir
_weir() {
	local at=weir word
	local -a offers
	for word in "${(@)words[2,CURRENT-1]}"; do
		case "$at $word" in %s) at+=" $word" ;; esac
	done
	case "$at $words[CURRENT-1]" in
%s	esac
	case "$at:$PREFIX" in
%s	esac
	_describe weir offers
}
if [[ $funcstack[1] == _weir ]]; then _weir "$@"; else compdef _weir weir; fi
`, paths(all, "|"), valueCases(all, "_files", func(words []string) string { return "compadd -- " + text.Shell(words...) }), &cases)
}

// Fish is the completion script for fish.
func Fish(app *cli.App) string {
	all := commands(app)
	var b strings.Builder
	fmt.Fprintf(&b, `function __weir_at
	set -l at weir
	for word in (commandline -opc)[2..]
		contains -- "$at $word" %s; and set at "$at $word"
	end
	test "$at" = "$argv"
end
complete -c weir -f
`, paths(all, " "))
	for _, c := range all {
		line := func(options ...string) {
			fmt.Fprintln(&b, "complete -c weir -n", text.Shell("__weir_at "+c.path), text.Shell(options...))
		}
		for _, sub := range c.VisibleCommands() {
			line("-a", sub.Name, "-d", sub.Usage)
		}
		if isPath(c.ArgsUsage) {
			line("-F")
		} else if words := c.choices(); words != nil {
			line("-a", strings.Join(words, " "))
		}
		for _, f := range c.flags {
			options := []string{"-d", f.usage}
			for _, name := range f.names {
				if long, ok := strings.CutPrefix(name, "--"); ok {
					options = append(options, "-l", long)
				} else {
					options = append(options, "-s", name[1:])
				}
			}
			if isPath(f.value) {
				options = append(options, "-r", "-F")
			} else if f.value != "" {
				options = append(options, "-x", "-a", strings.Join(f.choices(), " "))
			}
			line(options...)
		}
	}
	return b.String()
}
