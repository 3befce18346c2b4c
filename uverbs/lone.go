package uverbs

// Write posts an [OpWrite].
func (qp *QP) Write(id uint64, local Slice, remote Remote) error {
	return qp.postLone(SendWR{ID: id, Op: OpWrite, Local: local, Remote: remote})
}

// Read posts an [OpRead].
func (qp *QP) Read(id uint64, local Slice, remote Remote) error {
	return qp.postLone(SendWR{ID: id, Op: OpRead, Local: local, Remote: remote})
}

// Send posts an [OpSend].
func (qp *QP) Send(id uint64, local Slice) error {
	return qp.postLone(SendWR{ID: id, Op: OpSend, Local: local})
}

// WriteInline posts an [OpWrite] of inline bytes.
func (qp *QP) WriteInline(id uint64, data []byte, remote Remote) error {
	return qp.postLone(SendWR{ID: id, Op: OpWrite, Inline: data, Remote: remote})
}

// SendInline posts an [OpSend] of inline bytes.
func (qp *QP) SendInline(id uint64, data []byte) error {
	return qp.postLone(SendWR{ID: id, Op: OpSend, Inline: data})
}

// Recv posts a receive.
func (qp *QP) Recv(id uint64, local Slice) error {
	_, err := qp.PostRecv(RecvWR{ID: id, Local: local})
	return err
}

func (qp *QP) postLone(wr SendWR) error {
	_, err := qp.PostSend(wr)
	return err
}
