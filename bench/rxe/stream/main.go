//go:build linux

// Stream prints the nanoseconds that some rounds take between two processes on
// rdmanet. In a round the client writes BURST messages of SIZE bytes, and the server
// reads them and writes 64 bytes. It mirrors ../testdata/stream.c.
//
//	stream ADDRESS SIZE BURST ROUNDS
package main

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/goverbs/goverbs/rdmanet"
)

const replySize, stampSize = 64, 8

var config = rdmanet.Config{ReadBuffer: 128 << 10, WriteBuffer: 128 << 10, QueueDepth: 128}

// end is one end of the connection. Each message ends with its number.
type end struct {
	conn           net.Conn
	sent, received uint64
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func (e *end) send(message []byte) {
	e.sent++
	binary.NativeEndian.PutUint64(message[len(message)-stampSize:], e.sent)
	must(e.conn.Write(message))
}

func (e *end) receive(message []byte) {
	must(io.ReadFull(e.conn, message))
	e.received++
	if binary.NativeEndian.Uint64(message[len(message)-stampSize:]) != e.received {
		log.Fatalf("message %d is wrong", e.received)
	}
}

// warmUp is how many rounds come before those that count.
func warmUp(rounds int) int { return rounds/10 + 1 }

func serve(host string, message []byte, burst, rounds int) {
	listener := must(config.Listen(net.JoinHostPort(host, "0")))
	fmt.Println(listener.Addr())
	e, reply := end{conn: must(listener.Accept())}, make([]byte, replySize)
	for range warmUp(rounds) + rounds {
		for range burst {
			e.receive(message)
		}
		e.send(reply)
	}
	// Closing must wait until the client has read its clock.
	must(io.Copy(io.Discard, e.conn))
	check(e.conn.Close())
}

func measure(address string, message []byte, burst, rounds int) {
	e, reply := end{conn: must(config.Dial(context.Background(), address))}, make([]byte, replySize)
	var start time.Time
	for round := -warmUp(rounds); round < rounds; round++ {
		if round == 0 {
			start = time.Now()
		}
		for range burst {
			e.send(message)
		}
		e.receive(reply)
	}
	fmt.Println(time.Since(start).Nanoseconds())
	check(e.conn.Close())
}

func main() {
	log.SetFlags(0)
	serving := flag.Bool("serve", false, "be the server, which the client starts")
	flag.Parse()
	if flag.NArg() != 4 {
		log.Fatal("usage: stream ADDRESS SIZE BURST ROUNDS")
	}
	number := func(i int) int { return must(strconv.Atoi(flag.Arg(i))) }
	message, burst, rounds := make([]byte, max(number(1), stampSize)), number(2), number(3)
	if *serving {
		serve(flag.Arg(0), message, burst, rounds)
		return
	}
	server := exec.Command(os.Args[0], append([]string{"-serve"}, flag.Args()...)...)
	server.Stderr = os.Stderr
	from := must(server.StdoutPipe())
	check(server.Start())
	var address string
	must(fmt.Fscanln(from, &address))
	measure(address, message, burst, rounds)
	check(server.Wait())
}
