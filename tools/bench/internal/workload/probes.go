package workload

import (
	"errors"

	"weir/tools/bench/internal/meter"
	"weir/tools/bench/internal/report"
)

// syscalls readies a probe that counts the device's system calls. Counting
// slows them, so only the workloads about them use it.
func (t *trial) syscalls() (p probe, stop func(), err error) {
	cost := meter.SyscallCost()
	tracer, err := meter.Trace(t.device.PID())
	if err != nil {
		return nil, nil, err
	}
	finish := func(s report.Sample, w window) error {
		counts, err := tracer.Read()
		scale := 100_000 / float64(w.Delivered)
		s[report.DatapathCalls], s[report.IOCalls], s[report.AllCalls] = counts.Datapath*scale, counts.IO*scale, counts.All*scale
		s[report.EntryShare] = counts.All * cost.Seconds() / w.cpu.Seconds()
		return err
	}
	return func() (func(report.Sample, window) error, error) { return finish, tracer.Reset() }, tracer.Close, nil
}

// measureSyscalls is [trial.measure] with the device's system calls counted.
func (t *trial) measureSyscalls(drive driver) (report.Sample, error) {
	p, stop, err := t.syscalls()
	if err != nil {
		return nil, err
	}
	defer stop()
	return t.measure(drive, p)
}

// stackWork is a probe for what bulk traffic costs the device's kernel.
func (t *trial) stackWork() (func(report.Sample, window) error, error) {
	read := func() (trips, interrupts float64, err error) {
		trips, err1 := meter.StackTrips(t.device.PID())
		interrupts, err2 := meter.Interrupts(t.DeviceCPUs[0])
		return trips, interrupts, errors.Join(err1, err2)
	}
	oldTrips, oldInterrupts, err := read()
	return func(s report.Sample, w window) error {
		trips, interrupts, err := read()
		s[report.Trips] = (trips - oldTrips) / w.wall.Seconds()
		s[report.Interrupts] = (interrupts - oldInterrupts) / w.wall.Seconds()
		if ghz := meter.GHz(); ghz > 0 {
			s[report.CyclesPerByte] = ghz * float64(w.cpu.Nanoseconds()) / float64(w.Delivered*bulkSize)
		}
		return err
	}, err
}

const mebibyte = 1 << 20

func addMemory(s report.Sample, m meter.Memory) {
	s[report.Resident], s[report.PeakResident] = m.Resident/mebibyte, m.Peak/mebibyte
	s[report.Descriptors], s[report.Sockets] = float64(m.Descriptors), float64(m.Sockets)
}
