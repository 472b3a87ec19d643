package text

import (
	"os/exec"
	"strings"
	"testing"
)

func TestShellKeepsWordsWhole(t *testing.T) {
	words := []string{"eth0", "", "a b", "it's", "$(echo x)", "`echo x`", "*", "~", "a;b", `\`, "a\nb", "#", "{a,b}"}
	out, err := exec.Command("sh", "-c", `printf '%s\0' `+Shell(words...)).Output()
	if want := strings.Join(words, "\x00") + "\x00"; err != nil || string(out) != want {
		t.Errorf("sh read %q (%v), want %q", out, err, want)
	}
}
