// Kv is a key-value store whose gets cost the server no CPU: clients READ its
// table, and a checksum tells them when a put got in the way.
//
//	kv serve :7471
//	kv put 192.0.2.1:7471 colour blue
//	kv get 192.0.2.1:7471 colour
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	tableSlots = 1024
	timeout    = time.Minute
)

// Every message goes inline, so that none needs a registered buffer.
var options = cm.Options{QP: uverbs.QPConfig{MaxInline: slotSize, ScatterToCQE: true}}

var errUsage = errors.New("usage: kv serve ADDRESS | put ADDRESS KEY VALUE | get ADDRESS KEY")

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil {
		log.Fatal("kv: ", err)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	switch {
	case len(args) == 2 && args[0] == "serve":
		listener, err := cm.Listen(args[1], options)
		if err != nil {
			return err
		}
		defer listener.Close()
		fmt.Fprintln(out, "listening at", listener.Addr())
		return newTable(tableSlots).serveAll(ctx, listener)

	case len(args) == 4 && args[0] == "put":
		return call(ctx, args[1], func(ctx context.Context, c *client) error {
			return c.put(ctx, args[2], args[3])
		})

	case len(args) == 3 && args[0] == "get":
		return call(ctx, args[1], func(ctx context.Context, c *client) error {
			value, err := c.get(ctx, args[2])
			if err == nil {
				fmt.Fprintf(out, "%q\n", value)
			}
			return err
		})
	}
	return errUsage
}

// call runs do with a client of the server at address.
func call(ctx context.Context, address string, do func(context.Context, *client) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := cm.Dial(ctx, address, nil, options)
	if err != nil {
		return err
	}
	defer conn.Close()
	c, err := newClient(ctx, conn.QP())
	if err != nil {
		return err
	}
	defer c.Close()
	return do(ctx, c)
}
