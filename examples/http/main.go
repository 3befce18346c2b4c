// Http serves HTTP over RDMA and fetches a page from it. Only the listener and the
// dial function differ from TCP's. Without an address, it runs between two simulated
// adapters, and so on any machine.
//
//	go run ./examples/http
//	go run ./examples/http -listen 192.0.2.1:7471
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"time"

	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

func main() {
	address := flag.String("listen", "", "the `address` of an RDMA device, with a port (default: a simulated one)")
	flag.Parse()
	if flag.NArg() != 0 {
		fmt.Fprintf(os.Stderr, "http: unexpected argument %q; give an address with -listen\n", flag.Arg(0))
		os.Exit(2)
	}
	if err := run(os.Stdout, *address); err != nil {
		fmt.Fprintln(os.Stderr, "http:", err)
		os.Exit(1)
	}
}

func run(out io.Writer, address string) error {
	if address == "" {
		fabric := uverbstest.NewFabric(uverbstest.Config{})
		defer fabric.Close()
		client, server := fabric.NewAdapter(), fabric.NewAdapter()
		fmt.Fprintf(out, "Simulating a client, %v, and a server, %v.\n", client, server)
		address = netip.AddrPortFrom(server.Addr(), 7471).String()
	}
	listener, err := rdmanet.Listen(address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(greet), ReadHeaderTimeout: time.Minute}
	defer server.Close()
	go server.Serve(listener) //nolint:errcheck // A failure shows in the fetch.
	return fetch(out, "http://"+listener.Addr().String()+"/")
}

func greet(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintf(w, "hello over RDMA, %s", r.RemoteAddr)
}

func fetch(out io.Writer, url string) error {
	client := &http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return rdmanet.Dial(ctx, address) },
	}}
	defer client.CloseIdleConnections()
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	if err == nil {
		fmt.Fprintf(out, "GET %s: %d %q\n", url, response.StatusCode, page)
	}
	return err
}
