package lab

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
)

// serveDNS answers every question with the server's own address.
func (s *stage) serveDNS(addr netip.Addr) (stop func(), err error) {
	socket, err := s.Backends.ListenUDP(netip.AddrPortFrom(addr, dnsPort))
	if err != nil {
		return nil, err
	}
	server := &dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		for _, q := range query.Question {
			header := dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		}
		_ = w.WriteMsg(reply) // the client notices a failure
	})}
	var running sync.WaitGroup
	running.Go(func() { _ = server.ActivateAndServe() })
	return func() {
		_ = socket.Close()
		running.Wait()
	}, nil
}

// resolve asks one question from a new port, and returns who answered.
func resolve(ctx context.Context, name string) (backend string, err error) {
	client := dns.Client{Timeout: 10 * time.Second}
	reply, _, err := client.ExchangeContext(ctx, new(dns.Msg).SetQuestion(name, dns.TypeA), vip(dnsPort).String())
	if err != nil {
		return "", fmt.Errorf("resolve %s: %w", name, err)
	}
	for _, record := range reply.Answer {
		if a, ok := record.(*dns.A); ok && a.Hdr.Name == name {
			return a.A.String(), nil
		}
	}
	return "", fmt.Errorf("resolve %s: the reply has no address for it", name)
}
