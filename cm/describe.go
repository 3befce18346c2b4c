package cm

import "fmt"

// Each object has a String, since fmt would print its insides and race with its users.

func (l *Listener) String() string { return fmt.Sprintf("listener at %v", l.addr) }
func (r *Route) String() string    { return fmt.Sprintf("route from %v to %v", r.local, r.remote) }
func (r *Request) String() string  { return fmt.Sprintf("request from %v to %v", r.remote, r.local) }
func (c *Conn) String() string     { return fmt.Sprintf("connection from %v to %v", c.local, c.b.remote) }
func (c *UDConn) String() string   { return fmt.Sprintf("datagram service at %v", c.b.local) }
func (l *Lookup) String() string   { return fmt.Sprintf("lookup from %v of %v", l.remote, l.conn) }
func (g *Group) String() string    { return fmt.Sprintf("group %v of %v", g.addr, g.conn) }
