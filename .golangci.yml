version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - asciicheck
    - bidichk
    - bodyclose
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - exptostd
    - gocheckcompilerdirectives
    - gocritic
    - gosec
    - intrange
    - makezero
    - mirror
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    errcheck:
      exclude-functions:
        - golang.org/x/sys/unix.Close
    gocritic:
      disabled-checks:
        - ifElseChain
    gosec:
      excludes:
        - G103 # unsafe: rings and packet buffers are shared with the kernel
        - G104 # errcheck covers it
        - G115 # narrowing integers is what packet code does
        - G204 # these four: an operator's paths and commands are not an attack
        - G304
        - G702
        - G703
        - G602 # guesses at slice bounds, wrongly
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: lax
    presets:
      - std-error-handling
    rules:
      - path: (_test\.go$|^tools/|^internal/netlab/)
        linters: [gosec]

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [weir]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
