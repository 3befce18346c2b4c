package uverbs_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// A client writes into a server's memory. Here both are on a simulated device; for
// a real one, import a provider and open its name, or "". In these examples, must
// and check stop the program at an error.
func Example() {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	defer fabric.Close()
	dev := must(uverbs.Open(fabric.NewAdapter().Name()))
	defer dev.Close() // closes everything made from it

	pd := must(dev.NewPD())
	cq := must(dev.NewCQ(uverbs.CQConfig{}))
	client := must(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))
	server := must(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))
	source := must(pd.Alloc(64, uverbs.LocalWrite))
	target := must(pd.Alloc(64, uverbs.RemoteWrite))

	// Two hosts swap their endpoints, and the target's Remote, by any channel.
	check(client.Connect(must(server.Endpoint())))
	check(server.Connect(must(client.Endpoint())))

	n := copy(source.Bytes(), "hello, RDMA")
	check(client.Write(1, source.Slice(0, n), target.Remote()))
	must(cq.Next(context.Background()))
	fmt.Printf("%s\n", target.Bytes()[:n])
	// Output: hello, RDMA
}

func ExampleQP_Connect() {
	a, b, closeAll := twoHosts(uverbs.QPConfig{Type: uverbs.RC})
	defer closeAll()

	// Each end sends its endpoint to the other, and connects to the one it gets.
	for from, to := range map[*host]*host{a: b, b: a} {
		message := must(must(from.qp.Endpoint()).MarshalBinary())

		var peer uverbs.Endpoint
		check(peer.UnmarshalBinary(message))
		check(to.qp.Connect(peer))
	}
	fmt.Println(must(a.qp.Query()).State, must(b.qp.Query()).State)
	// Output: RTS RTS
}

// A send needs a receive at the peer.
func ExampleQP_Send() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()

	check(server.qp.Recv(1, server.mr.All()))
	n := copy(client.mr.Bytes(), "ping")
	check(client.qp.Send(2, client.mr.Slice(0, n)))

	sent, received := must(client.cq.Next(ctx)), must(server.cq.Next(ctx))
	fmt.Printf("%d %v, %d %v %q\n", sent.ID, sent.Op, received.ID, received.Op, server.mr.Bytes()[:received.Len])
	// Output: 2 send, 1 receive "ping"
}

// A SendWR can ask for more than Send can, such as an immediate value.
func ExampleQP_PostSend() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()

	room := server.mr.Slice(0, 64)
	check(server.qp.Recv(1, room))
	must(client.qp.PostSend(uverbs.SendWR{ID: 2, Op: uverbs.OpSendImm, Imm: 42, Inline: []byte("ping")}))

	sent, received := must(client.cq.Next(ctx)), must(server.cq.Next(ctx))
	fmt.Println(sent.ID, sent.Op, sent.Status)
	fmt.Printf("%d %v %q with %d\n", received.ID, received.Op, room.Bytes()[:received.Len], received.Imm)
	// Output:
	// 2 send with immediate success
	// 1 receive "ping" with 42
}

// Writes, reads and atomics need nothing of the peer's CPU. A batch runs in order,
// so one completion can stand for all of it.
func ExampleQP_PostSend_oneSided() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()
	counter := server.mr.Slice(0, 8).Remote()

	before, after := client.mr.Slice(0, 8), client.mr.Slice(8, 16)
	must(client.qp.PostSend(
		uverbs.SendWR{Op: uverbs.OpWrite, Flags: uverbs.Unsignaled, Inline: binary.NativeEndian.AppendUint64(nil, 100), Remote: counter},
		uverbs.SendWR{Op: uverbs.OpFetchAdd, Flags: uverbs.Unsignaled, Value: 5, Local: before, Remote: counter},
		uverbs.SendWR{Op: uverbs.OpRead, Flags: uverbs.Fence, Local: after, Remote: counter},
	))
	must(client.cq.Next(ctx))
	fmt.Println(binary.NativeEndian.Uint64(before.Bytes()), binary.NativeEndian.Uint64(after.Bytes()))
	// Output: 100 105
}

func ExampleCQ_Wait() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()
	const requests = 3
	for id := range uint64(requests) {
		check(client.qp.Read(id, client.mr.Slice(0, 64), server.mr.Remote()))
	}

	wcs := make([]uverbs.Completion, 16)
	for left := requests; left > 0; {
		n := must(client.cq.Wait(ctx, wcs))
		for _, wc := range wcs[:n] {
			check(wc.Err())
			fmt.Println("request", wc.ID, "read", wc.Len, "bytes")
		}
		left -= n
	}

	ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	_, err := client.cq.Wait(ctx, wcs)
	fmt.Println(err)
	// Output:
	// request 0 read 64 bytes
	// request 1 read 64 bytes
	// request 2 read 64 bytes
	// context deadline exceeded
}

// A Remote travels in binary or, as here, as text.
func ExampleRemote() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()
	type offer struct{ Table uverbs.Remote }

	copy(server.mr.Bytes(), "zeroone two ")
	message := must(json.Marshal(offer{server.mr.Slice(0, 12).Remote()}))

	var got offer
	check(json.Unmarshal(message, &got))
	row := client.mr.Slice(0, 4)
	check(client.qp.Read(1, row, must(got.Table.Slice(8, 12))))
	must(client.cq.Next(ctx))
	fmt.Printf("%q\n", row.Bytes())

	_, err := got.Table.Slice(12, 16)
	fmt.Println(errors.Is(err, uverbs.ErrOutOfRange))
	// Output:
	// "two "
	// true
}

// A UD QP has no connection: each send names its destination.
func ExampleQP_Activate() {
	client, server, closeAll := twoHosts(uverbs.QPConfig{Type: uverbs.UD, QKey: 0x1234})
	defer closeAll()
	check(client.qp.Activate())
	check(server.qp.Activate())

	// A datagram lands after room for a network header.
	room := server.mr.Slice(0, uverbs.GRHLen+64)
	check(server.qp.Recv(1, room))

	peer := must(server.qp.Endpoint())
	to := uverbs.Destination{AH: must(client.pd.NewAH(peer.Path())), QP: peer.QP, QKey: peer.QKey}
	must(client.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Inline: []byte("a datagram"), To: to}))

	wc := must(server.cq.Next(ctx))
	fmt.Printf("%q from %v\n", room.Bytes()[uverbs.GRHLen:wc.Len], must(uverbs.ParseGRH(room.Bytes())).Source.Addr())
	// Output: "a datagram" from 198.18.0.1
}

// One pool of receives serves any number of connections.
func ExampleSRQ() {
	clients, server, closeAll := twoHosts(uverbs.QPConfig{})
	defer closeAll()
	const buffers, size = 8, 64
	buffer := func(id uint64) uverbs.Slice { return server.mr.Slice(int(id)*size, int(id+1)*size) }
	srq := must(server.pd.NewSRQ(uverbs.SRQConfig{Depth: buffers}))
	for id := range uint64(buffers) {
		must(srq.PostRecv(uverbs.RecvWR{ID: id, Local: buffer(id)}))
	}

	names := map[uverbs.QPN]string{}
	for _, name := range []string{"first", "second"} {
		ours := must(server.pd.NewQP(uverbs.QPConfig{RecvCQ: server.cq, SRQ: srq}))
		theirs := must(clients.pd.NewQP(uverbs.QPConfig{SendCQ: clients.cq}))
		connect(ours, theirs)
		names[ours.Number()] = name
		check(theirs.SendInline(1, []byte("hello")))

		wc := must(server.cq.Next(ctx))
		fmt.Printf("%q in buffer %d from the %s client\n", buffer(wc.ID).Bytes()[:wc.Len], wc.ID, names[wc.QP])
		must(srq.PostRecv(uverbs.RecvWR{ID: wc.ID, Local: buffer(wc.ID)}))
	}
	// Output:
	// "hello" in buffer 0 from the first client
	// "hello" in buffer 1 from the second client
}

// A window lends a peer part of a region, until it is invalidated.
func ExampleQP_Bind() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{Windows: true})
	defer closeAll()
	private := must(server.pd.Alloc(4096, uverbs.LocalWrite|uverbs.WindowBind))
	window := must(server.pd.NewMW(uverbs.WindowType2))

	lent := must(server.qp.Bind(uverbs.BindWR{Window: window, Slice: private.Slice(100, 200), Access: uverbs.RemoteWrite}))
	must(server.cq.Next(ctx))
	check(client.qp.WriteInline(1, []byte("inside"), lent))
	must(client.cq.Next(ctx))
	fmt.Printf("%s\n", private.Bytes()[100:106])

	must(server.qp.PostSend(uverbs.SendWR{Op: uverbs.OpLocalInvalidate, Invalidate: lent.Key}))
	must(server.cq.Next(ctx))
	check(client.qp.WriteInline(1, []byte("inside"), lent))
	_, err := client.cq.Next(ctx)
	fmt.Println(errors.Is(err, uverbs.StatusRemoteAccess))
	// Output:
	// inside
	// true
}

// A failed request fails its QP, which flushes the others and remembers the cause.
func ExampleQP_Err() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()
	write := uverbs.SendWR{Op: uverbs.OpWrite, Inline: []byte("data"), Remote: server.mr.Remote()}
	check(server.mr.Close())

	must(client.qp.PostSend(write, write))
	for range 2 {
		_, err := client.cq.Next(ctx)
		fmt.Println("refused:", errors.Is(err, uverbs.StatusRemoteAccess), "flushed:", errors.Is(err, uverbs.StatusFlushed))
	}
	fmt.Println("the QP was refused:", errors.Is(client.qp.Err(), uverbs.StatusRemoteAccess))
	// Output:
	// refused: true flushed: false
	// refused: true flushed: true
	// the QP was refused: true
}

// RemoteIO makes a peer's memory an io.ReaderAt and io.WriterAt.
func ExampleRemoteIO() {
	client, server, closeAll := twoConnectedHosts(uverbs.QPConfig{})
	defer closeAll()
	table := server.mr.Slice(0, 12)
	copy(table.Bytes(), "hello, ....\n")

	r := must(client.qp.NewRemoteIO(table.Remote(), uverbs.RemoteIOConfig{}))
	defer r.Close()
	must(r.WriteAt([]byte("RDMA"), 7))
	must(io.Copy(os.Stdout, io.NewSectionReader(r, 0, r.Size())))
	// Output: hello, RDMA
}

var ctx = context.Background()

// A host is what the examples need of one machine.
type host struct {
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	qp  *uverbs.QP
	mr  *uverbs.MR
}

func newHost(fabric *uverbstest.Fabric, config uverbs.QPConfig) *host {
	h := &host{dev: must(uverbs.Open(fabric.NewAdapter().Name()))}
	h.pd, h.cq = must(h.dev.NewPD()), must(h.dev.NewCQ(uverbs.CQConfig{}))
	config.SendCQ = h.cq
	h.qp = must(h.pd.NewQP(config))
	h.mr = must(h.pd.Alloc(4096, uverbs.RemoteWrite|uverbs.RemoteRead|uverbs.RemoteAtomic))
	return h
}

func twoHosts(config uverbs.QPConfig) (a, b *host, closeAll func()) {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	a, b = newHost(fabric, config), newHost(fabric, config)
	return a, b, func() {
		check(errors.Join(a.dev.Close(), b.dev.Close()))
		fabric.Close()
	}
}

func twoConnectedHosts(config uverbs.QPConfig) (a, b *host, closeAll func()) {
	a, b, closeAll = twoHosts(config)
	connect(a.qp, b.qp)
	return a, b, closeAll
}

func connect(a, b *uverbs.QP) {
	check(a.Connect(must(b.Endpoint())))
	check(b.Connect(must(a.Endpoint())))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
