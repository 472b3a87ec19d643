package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"weir/cmd/internal/config"
	"weir/cmd/internal/metrics"
	"weir/internal/drop"
	"weir/internal/netlab/labtest"
)

const root = "../../"

// readAll maps the files that match some patterns to their text.
func readAll(t *testing.T, patterns ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, pattern := range patterns {
		paths, err := filepath.Glob(root + pattern)
		if err != nil || len(paths) == 0 {
			t.Fatalf("no file matches %s (%v)", pattern, err)
		}
		for _, path := range paths {
			text, err := os.ReadFile(path)
			labtest.Must(t, err)
			files[strings.TrimPrefix(path, root)] = string(text)
		}
	}
	return files
}

func readPage(t *testing.T, name string) string {
	t.Helper()
	return readAll(t, name)[name]
}

func TestEveryDropReasonIsDocumented(t *testing.T) {
	page := readPage(t, "docs/troubleshooting.md")
	for why := range drop.All() {
		row := fmt.Sprintf("| `%s` | %s | %s |", why, why.Cause(), why.Advice())
		if why.Cause() == "" || why.Advice() == "" || !strings.Contains(page, row) {
			t.Errorf("want a cause and advice in internal/drop, and in docs/troubleshooting.md the row\n%s", row)
		}
	}
}

func TestEveryMetricIsDocumented(t *testing.T) {
	var rows []string
	for _, m := range regexp.MustCompile("\n\\| `(weir_\\w+)` \\|").FindAllStringSubmatch(readPage(t, "docs/monitoring.md"), -1) {
		rows = append(rows, m[1])
	}
	if want := metrics.Names(); !slices.Equal(rows, want) {
		t.Errorf("docs/monitoring.md has the rows\n%v\nwant\n%v", rows, want)
	}
}

// The keys are taken from the source, so that a new table cannot be overlooked.
func TestEveryKeyOfEveryTableIsDocumented(t *testing.T) {
	var manual strings.Builder
	for _, page := range readAll(t, "docs/*.md") {
		manual.WriteString(regexp.MustCompile("(?s)```.*?```").ReplaceAllString(page, ""))
	}
	uses := regexp.MustCompile(`(?s)[kK]eys(?::| =) +[^{\n]*\[\]string\{.*?\}|\b(?:f|fields|top)\["\w+"\]`)
	keys := map[string]bool{}
	for name, source := range readAll(t, "cmd/internal/config/*.go") {
		if !strings.HasSuffix(name, "_test.go") {
			for _, m := range regexp.MustCompile(`"(\w+)"`).FindAllStringSubmatch(strings.Join(uses.FindAllString(source, -1), ""), -1) {
				keys[m[1]] = true
			}
		}
	}
	if !keys["workers"] || !keys["rise"] || !keys["router_id"] {
		t.Fatalf("found only the keys %v", keys)
	}
	for key := range keys {
		if !regexp.MustCompile("[`\\[{,.] ?" + key + "(`|\\]| =)").MatchString(manual.String()) {
			t.Errorf("the key %s is not documented", key)
		}
	}
}

// someService completes an example that shows only a part of a file.
const someService = "[[service]]\nname = \"example\"\nlisten = \"203.0.113.1:9\"\nbackends = \"192.0.2.2:9\"\n"

func TestEveryExampleLoads(t *testing.T) {
	examples := readAll(t, "examples/*.toml")
	for name, page := range readAll(t, "README.md", "docs/*.md") {
		for _, at := range regexp.MustCompile("(?s)```toml\n(.*?)```").FindAllStringSubmatchIndex(page, -1) {
			block := page[at[2]:at[3]]
			switch first := regexp.MustCompile(`(?m)^ *[^#\s]`).FindString(block); {
			case !strings.HasSuffix(first, "["):
				block = someService + block
			case !strings.Contains(block, "[[service]]") && !strings.Contains(block, "[[tunnel]]"):
				block += someService
			}
			examples[fmt.Sprintf("%s:%d", name, 1+strings.Count(page[:at[0]], "\n"))] = block
		}
	}
	host := config.Host{IPv6: true}
	host.Ports.First, host.Ports.Last = 32768, 60999
	for cpu := range 128 {
		host.CPUs, host.UsableCPUs = append(host.CPUs, cpu), append(host.UsableCPUs, cpu)
	}
	dir := t.TempDir()
	path := filepath.Join(dir, "weir.toml")
	labtest.Must(t, os.WriteFile(filepath.Join(dir, "wg0.conf"), []byte(readPage(t, "examples/wg0.conf")), 0o600))
	for name, text := range examples {
		labtest.Must(t, os.WriteFile(path, []byte(strings.ReplaceAll(text, "/etc/wireguard/", "")), 0o600))
		if _, err := config.Load(path, config.Flags{}, host); err != nil {
			t.Errorf("%s:\n%v", name, err)
		}
	}
}
