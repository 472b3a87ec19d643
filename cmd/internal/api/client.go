package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"net/http"
	"net/url"
	"time"

	"weir/cmd/internal/unixsock"
)

// How long a daemon may take to start its answer. A change may have to move
// every bucket; a stopped daemon must not hang a health check.
const (
	queryPatience  = 15 * time.Second
	changePatience = 5 * time.Minute
)

// Client talks to a daemon.
type Client struct {
	Instance string   // its name, for messages
	Sockets  []string // tried in order
}

func (c Client) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	var failure error
	for _, path := range c.Sockets {
		conn, err := unixsock.Dial(ctx, path)
		switch {
		case err == nil:
			return conn, nil
		case errors.Is(err, fs.ErrPermission):
			failure = fmt.Errorf("connect to %s: %w; only the daemon's user and root may", path, err)
		case failure == nil:
			failure = fmt.Errorf("no daemon of instance %q answers at %s (%w); start one with `weir run`, or check --instance", c.Instance, path, err)
		}
	}
	return nil, failure
}

// do returns a response that succeeded.
func (c Client) do(ctx context.Context, method, route string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://weir/v1/"+route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{DialContext: c.dial, DisableKeepAlives: true, ResponseHeaderTimeout: changePatience}
	if method == http.MethodGet {
		transport.ResponseHeaderTimeout = queryPatience
	}
	response, err := transport.RoundTrip(request)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("the daemon of instance %q did not answer within %v", c.Instance, transport.ResponseHeaderTimeout)
	}
	if err != nil || response.StatusCode == http.StatusOK {
		return response, err
	}
	defer response.Body.Close()
	failure := &Error{response.StatusCode, "the daemon answered " + response.Status}
	_ = json.NewDecoder(response.Body).Decode(failure) // or else the status has to do
	return nil, failure
}

func call[T any](ctx context.Context, c Client, method, route string, body []byte) (result T, err error) {
	response, err := c.do(ctx, method, route, body)
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(&result); err != nil {
		return result, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return result, nil
}

// Get asks for one value. A route is given without its version: "status".
func Get[T any](ctx context.Context, c Client, route string) (T, error) {
	return call[T](ctx, c, http.MethodGet, route, nil)
}

// Post asks for a change.
func Post[Out, In any](ctx context.Context, c Client, route string, request In) (result Out, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return result, err
	}
	return call[Out](ctx, c, http.MethodPost, route, body)
}

// List streams a list. An error is the last thing it yields.
func List[T any](ctx context.Context, c Client, route string, query url.Values) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		var none T
		response, err := c.do(ctx, http.MethodGet, route+"?"+query.Encode(), nil)
		if err != nil {
			yield(none, err)
			return
		}
		defer response.Body.Close()
		if err := readList(response.Body, func(item T) bool { return yield(item, nil) }); err != nil {
			yield(none, fmt.Errorf("the daemon's list broke off: %w", err))
		}
	}
}
