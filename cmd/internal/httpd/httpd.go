// Package httpd runs an HTTP server whose owner can wait for its handlers.
package httpd

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
)

// Serve runs server on l, and reports to failed if it stops by itself. stop
// closes l, cancels the requests, and returns once no handler is running.
func Serve(server *http.Server, l net.Listener, failed func(error)) (stop func()) {
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(context.Background())
	server.BaseContext = func(net.Listener) context.Context { return ctx }
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			running.Add(1)
		case http.StateClosed:
			running.Done()
		default:
		}
	}
	running.Go(func() {
		if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
			failed(err)
		}
	})
	return func() {
		_ = server.Close()
		cancel() // second, or a stream that is cut short would end as if it were whole
		running.Wait()
	}
}
