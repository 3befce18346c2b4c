package rdmanet_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/goverbs/goverbs/rdmanet"
)

func ExampleDial() {
	conn, err := rdmanet.Dial(context.Background(), "192.0.2.1:7471")
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	fmt.Fprintln(conn, "hello")
	err = conn.(*rdmanet.Conn).CloseWrite()
	if err == nil {
		_, err = io.Copy(os.Stdout, conn)
	}
	if err != nil {
		log.Print(err)
	}
}

// RDMA neither authenticates nor encrypts. TLS does both, as it does over TCP.
func Example_tls() {
	certificate, err := tls.LoadX509KeyPair("server.crt", "server.key")
	if err != nil {
		log.Fatal(err)
	}
	listener, err := rdmanet.Listen(":7471")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.NotFoundHandler(), ReadHeaderTimeout: time.Minute}
	go func() {
		log.Print(server.Serve(tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}})))
	}()

	conn, err := rdmanet.Dial(context.Background(), "192.0.2.1:7471")
	if err != nil {
		log.Fatal(err)
	}
	secure := tls.Client(conn, &tls.Config{ServerName: "server.example"})
	defer secure.Close()
	if err := secure.Handshake(); err != nil {
		log.Print(err)
	}
}

func Example_httpClient() {
	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return rdmanet.Dial(ctx, address) },
	}}
	response, err := client.Get("http://192.0.2.1:7471/")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
}
