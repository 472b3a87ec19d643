package meter

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
)

// Profile is a running perf record.
type Profile struct {
	cmd          *exec.Cmd
	control, ack *os.File
	output       bytes.Buffer
	status       chan error // of its start, then of its end
}

// StartProfile readies perf to record cpus, with call graphs, into file.
func StartProfile(file string, cpus []int) (*Profile, error) {
	names := make([]string, len(cpus))
	for i, cpu := range cpus {
		names[i] = strconv.Itoa(cpu)
	}
	p := &Profile{cmd: exec.Command("perf", "record", "-g", "-F", "4999", "-C", strings.Join(names, ","),
		"--no-buildid", "--delay=-1", "--control=fd:3,4", "-o", file)}
	theirControl, control, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirControl.Close()
	ack, theirAck, err := os.Pipe()
	if err != nil {
		control.Close()
		return nil, err
	}
	defer theirAck.Close()
	p.control, p.ack = control, ack
	p.cmd.ExtraFiles, p.cmd.Stderr = []*os.File{theirControl, theirAck}, &p.output
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	p.status = make(chan error, 2)
	go p.run()
	if err := <-p.status; err != nil {
		control.Close()
		ack.Close()
		return nil, fmt.Errorf("start perf: %w", err)
	}
	return p, nil
}

// run keeps its thread, as Pdeathsig fires when the thread that forked ends.
func (p *Profile) run() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := p.cmd.Start()
	p.status <- err
	if err == nil {
		p.status <- p.cmd.Wait()
	}
}

// Ready waits until perf has started up.
func (p *Profile) Ready() error { return p.tell("ping") }

// Enable starts the recording.
func (p *Profile) Enable() error { return p.tell("enable") }

// Stop ends the recording and waits for the file.
func (p *Profile) Stop() error {
	defer p.control.Close()
	defer p.ack.Close()
	_ = p.tell("stop") // the status tells why perf has gone
	if err := <-p.status; err != nil {
		return fmt.Errorf("perf: %w: %s", err, p.output.Bytes())
	}
	return nil
}

func (p *Profile) tell(command string) error {
	_, err := p.control.WriteString(command + "\n")
	if err == nil {
		_, err = p.ack.Read(make([]byte, 16))
	}
	if err != nil {
		return fmt.Errorf("tell perf to %s: %w", command, err)
	}
	return nil
}
