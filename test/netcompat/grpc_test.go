package netcompat

import (
	"context"
	"errors"
	"io"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/rdmanet"
)

// echoService is what protoc would generate for a unary and a streaming echo.
var echoService = grpc.ServiceDesc{
	ServiceName: "Echo",
	Methods: []grpc.MethodDesc{{
		MethodName: "Once",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			message := new(wrapperspb.BytesValue)
			return message, decode(message)
		},
	}},
	Streams: []grpc.StreamDesc{{
		StreamName: "Each", ClientStreams: true, ServerStreams: true,
		Handler: func(_ any, stream grpc.ServerStream) error {
			for {
				message := new(wrapperspb.BytesValue)
				if err := stream.RecvMsg(message); errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return err
				}
				if err := stream.SendMsg(message); err != nil {
					return err
				}
			}
		},
	}},
}

func newEcho(t *testing.T, serverSecurity, clientSecurity credentials.TransportCredentials) (*grpc.Server, *grpc.ClientConn) {
	l := listen(t)
	server := grpc.NewServer(grpc.Creds(serverSecurity))
	server.RegisterService(&echoService, nil)
	served := background(func() error { return server.Serve(l) })
	t.Cleanup(func() {
		server.Stop()
		check(t, <-served)
	})
	client := must(grpc.NewClient("passthrough:///"+l.Addr().String(),
		grpc.WithContextDialer(rdmanet.Dial),
		grpc.WithTransportCredentials(clientSecurity)))(t)
	t.Cleanup(func() { check(t, client.Close()) })
	return server, client
}

func openStream(t *testing.T, client *grpc.ClientConn) grpc.ClientStream {
	return must(client.NewStream(rdmatest.Context(t), &echoService.Streams[0], "/Echo/Each"))(t)
}

func exchange(t *testing.T, stream grpc.ClientStream, size int) {
	t.Helper()
	var reply wrapperspb.BytesValue
	check(t, stream.SendMsg(wrapperspb.Bytes(noise(size))))
	check(t, stream.RecvMsg(&reply))
	wantBytes(t, reply.GetValue(), noise(size))
}

func TestGRPCUnaryOverTLS(t *testing.T) {
	serverConfig, clientConfig := tlsConfigs(t)
	_, client := newEcho(t, credentials.NewTLS(serverConfig), credentials.NewTLS(clientConfig))
	for _, size := range []int{0, 1, large, 100} {
		var reply wrapperspb.BytesValue
		check(t, client.Invoke(rdmatest.Context(t), "/Echo/Once", wrapperspb.Bytes(noise(size)), &reply))
		wantBytes(t, reply.GetValue(), noise(size))
	}
}

// A graceful stop lets a stream go on to its end.
func TestGRPCStreaming(t *testing.T) {
	server, client := newEcho(t, insecure.NewCredentials(), insecure.NewCredentials())
	stream := openStream(t, client)
	exchange(t, stream, large)
	stopped := background(func() error { server.GracefulStop(); return nil })
	for size := range 20 {
		exchange(t, stream, size*size*size)
	}
	check(t, stream.CloseSend())
	if err := stream.RecvMsg(new(wrapperspb.BytesValue)); !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
	check(t, await(t, stopped))
}

func TestGRPCServerStops(t *testing.T) {
	server, client := newEcho(t, insecure.NewCredentials(), insecure.NewCredentials())
	stream := openStream(t, client)
	exchange(t, stream, 1)
	server.Stop()
	if err := stream.RecvMsg(new(wrapperspb.BytesValue)); status.Code(err) != codes.Unavailable {
		t.Errorf("the stream ended with %v", err)
	}
}
