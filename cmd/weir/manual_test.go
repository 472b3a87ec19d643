package main

import (
	"os/exec"
	"strings"
	"testing"

	"weir/internal/netlab/labtest"
)

// through feeds what a weir command prints, and more, to a program.
func through(t *testing.T, command, more, program string, args ...string) string {
	t.Helper()
	var printed strings.Builder
	if code := run(strings.Fields(command), nil, &printed, &printed); code != exitOK {
		t.Fatalf("weir %s: exit %d: %s", command, code, &printed)
	}
	cmd := exec.Command(labtest.NeedProgram(t, program), args...)
	cmd.Stdin = strings.NewReader(printed.String() + more + "\n")
	cmd.Dir = t.TempDir()
	cmd.Env = []string{"HOME=" + cmd.Dir, "PATH=/usr/bin:/bin", "LANG=C.UTF-8"}
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, out)
	}
	return strings.TrimSpace(string(out))
}

func TestShellsComplete(t *testing.T) {
	for line, want := range map[string]string{
		"weir buc":                       "bucket",
		"weir --instance x bucket mo":    "move",
		"weir bucket move 3 --pi":        "--pin",
		"weir run --tunnel x --engine m": "mmsg",
		"weir completion z":              "zsh",
	} {
		for shell, ask := range map[string]string{
			"bash": `COMP_WORDS=(LINE); COMP_CWORD=$((${#COMP_WORDS[@]}-1)); _weir weir "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"`,
			"fish": `function weir; end; complete -C 'LINE' | cut -f1`,
			// Without a terminal, stand-ins take the place of zsh's matching.
			"zsh": `compadd() { print -rl -- ${(M)${@%%:*}:#$PREFIX*} }; _describe() { compadd $offers }
				words=(LINE); CURRENT=$#words; PREFIX=$words[-1]; _weir`,
		} {
			got := through(t, "completion "+shell, strings.Replace(ask, "LINE", line, 1), shell)
			if got = strings.TrimPrefix(got, "zsh: command not found: compdef\n"); got != want {
				t.Errorf("%s completes %q with %q, want %q", shell, line, got, want)
			}
		}
	}
}

func TestManPageRendersEveryCommand(t *testing.T) {
	page := through(t, "man", "", "groff", "-man", "-ww", "-Tascii", "-P-cbou")
	want := []string{"weir bucket move BUCKET", "--config, -c FILE", "$WEIR_PIN_DIR"}
	for _, c := range newApp().VisibleCommands() {
		want = append(want, "weir "+c.Name)
	}
	for _, words := range want {
		if !strings.Contains(page, words) {
			t.Errorf("the page lacks %q", words)
		}
	}
	if strings.Contains(page, "troff:") {
		t.Errorf("groff complains:\n%s", page)
	}
}
