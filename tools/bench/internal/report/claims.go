package report

// claim is a published figure before and after a change, and where ours is.
type claim struct {
	what, published string
	workload        string
	metric          Metric
	scale           float64
	unit            string
}

func (r Results) engineClaims() Table {
	return r.claims(Table{Name: "engine-claims", Head: []string{"Per core", "Published", "weir, mmsg", "weir, sqpoll", "Ratio (range)"}}, Mmsg, SQPoll,
		claim{"Packets a second, 100,000 tunnels", "1.72 M to 6.84 M", ClaimPeers, Rate, 1, " k"},
		claim{"System calls for 100,000 packets", "3,125 to 0", ClaimPeers, AllCalls, 1, ""},
		claim{"CPU spent entering and leaving the kernel", "38% to under 2%", ClaimPeers, EntryShare, 100, "%"},
		claim{"Latency, 99.9th percentile", "48.2 µs to 4.1 µs", ClaimLatency, P999, 1, " µs"})
}

func (r Results) gsoClaims() Table {
	return r.claims(Table{Name: "gso-claims", Head: []string{"Per core", "Published", "weir, mmsg", "with GSO and GRO", "Ratio (range)"}}, NoGSO, Mmsg,
		claim{"Goodput", "2.14 to 18.72 Gbit/s", ClaimGSO, Rate, 1, " Gbit/s"},
		claim{"CPU for each gigabyte", "4.82 to 0.58 GHz·s", ClaimGSO, CyclesPerByte, 1, " GHz·s"},
		claim{"Trips through the stack a second", "1,880,000 to 215,000", ClaimGSO, Trips, 1, ""},
		claim{"Interrupts a second", "142,000 to 16,500", ClaimGSO, Interrupts, 1, ""},
		claim{"Jitter, 99th percentile", "3.84 to 0.42 ms", ClaimJitter, Jitter, 0.001, " ms"})
}

func (r Results) claims(t Table, before, after string, claims ...claim) Table {
	for _, c := range claims {
		run := r.Find(c.workload)
		if len(run.Series) == 0 {
			continue
		}
		a, b := run.Of(before), run.Of(after)
		t.add(c.what, c.published, withUnit(a.median(c.metric)*c.scale, c.unit), withUnit(b.median(c.metric)*c.scale, c.unit), b.Ratio(a, c.metric).String())
	}
	return t
}
