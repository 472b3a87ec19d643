// Package quicfile moves bytes over QUIC, with quic-go at both ends: a client
// uploads a file, the server returns it, and the client compares the two.
package quicfile

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
)

const (
	protocol   = "weir-lab"
	serverName = "backend.example"
)

// Identity is a throwaway certificate that servers show and clients trust.
type Identity struct{ server, client *tls.Config }

// NewIdentity makes an Identity.
func NewIdentity() (*Identity, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{DNSNames: []string{serverName}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, fmt.Errorf("make a certificate: %w", err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	return &Identity{
		server: &tls.Config{NextProtos: []string{protocol}, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}},
		client: &tls.Config{NextProtos: []string{protocol}, RootCAs: roots, ServerName: serverName},
	}, nil
}

// Serve answers on socket until stop, which closes it.
func (id *Identity) Serve(socket *net.UDPConn) (stop func(), err error) {
	return id.ServeWith(socket, nil)
}

// ServeWith is Serve with connection IDs from ids, unless that is nil.
func (id *Identity) ServeWith(socket *net.UDPConn, ids quic.ConnectionIDGenerator) (stop func(), err error) {
	transport := &quic.Transport{Conn: socket, ConnectionIDGenerator: ids}
	listener, err := transport.Listen(id.server, nil)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept(context.Background())
			if err != nil {
				return
			}
			running.Go(func() {
				if stream, err := conn.AcceptStream(context.Background()); err == nil {
					_, _ = io.Copy(stream, stream) // the client notices a failure
					_ = stream.Close()
				}
			})
		}
	})
	return func() {
		_, _ = transport.Close(), socket.Close()
		running.Wait()
	}, nil
}

// Dial connects to a server, which returns what is written to the first stream.
func (id *Identity) Dial(ctx context.Context, transport *quic.Transport, server netip.AddrPort) (*quic.Conn, error) {
	return transport.Dial(ctx, net.UDPAddrFromAddrPort(server), id.client, &quic.Config{HandshakeIdleTimeout: 20 * time.Second})
}

// Transfer sends size random bytes from socket to a server, and checks that
// they come back.
func (id *Identity) Transfer(ctx context.Context, socket *net.UDPConn, server netip.AddrPort, size int) error {
	conn, err := quic.Dial(ctx, socket, net.UDPAddrFromAddrPort(server), id.client, &quic.Config{HandshakeIdleTimeout: 20 * time.Second})
	if err != nil {
		return fmt.Errorf("connect to %s by QUIC: %w", server, err)
	}
	hangUp := func() { _ = conn.CloseWithError(0, "") }
	var sending sync.WaitGroup
	defer sending.Wait()
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	stream, err := conn.OpenStreamSync(ctx)
	if err != nil {
		return fmt.Errorf("open a stream to %s: %w", server, err)
	}
	file := make([]byte, size)
	_, _ = rand.Read(file)
	sending.Go(func() {
		_, _ = stream.Write(file) // a failure ends the read too
		_ = stream.Close()
	})
	got, err := io.ReadAll(stream)
	if err != nil {
		return fmt.Errorf("read from %s after %d bytes: %w", server, len(got), err)
	}
	if !bytes.Equal(got, file) {
		return fmt.Errorf("%s returned %d bytes that differ from the %d sent", server, len(got), size)
	}
	return nil
}
