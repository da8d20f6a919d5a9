package frame

import (
	"fmt"
	"slices"
	"sync"

	"tallygate/internal/kafka"
	"tallygate/internal/varint"
)

const (
	magicByte     = 'T'
	formatVersion = 2
	// MaxEntryBytes limits the size of one row between stages.
	MaxEntryBytes = 4 << 20
)

// AppendEntry appends entry to frame. An empty frame gets its header first.
func AppendEntry(frame []byte, entry *Entry) []byte {
	if len(frame) == 0 {
		frame = append(frame, magicByte, formatVersion)
	}
	frame, start := varint.BeginLengthPrefix(frame)
	return varint.EndLengthPrefix(entry.Append(frame), start)
}

// DecodeEntries decodes each entry of frame into entry, and calls visit with its encoding. An error that wraps
// varint.ErrNewerFormat must stop the stage; any other error makes the record a dead letter.
func DecodeEntries(frame []byte, entry *Entry, visit func(encoded []byte)) error {
	reader := varint.NewReader(frame)
	if first := reader.ReadUint8(); first != magicByte {
		return fmt.Errorf("the record was not written by Tallygate: its first byte is %#02x; expected %q", first, magicByte)
	}
	if err := varint.CheckVersion("a frame", int(reader.ReadUint8()), formatVersion); err != nil {
		return err
	}
	for index := 0; reader.HasMore(); index++ {
		encoded := reader.ReadBytes()
		if entry.Decode(encoded) != nil {
			return fmt.Errorf("entry %d of a frame of %d bytes is corrupt", index, len(frame))
		}
		visit(encoded)
	}
	return nil
}

// NewRouter returns the partitioner of topic for frames of one entry. getKey selects the partitioning field.
func NewRouter(topic kafka.Topic, getKey func(*Entry) []byte) func(frame []byte) kafka.Partition {
	return func(frame []byte) kafka.Partition {
		var entry Entry
		_ = DecodeEntries(frame, &entry, func([]byte) {}) // A corrupt frame can go to any partition.
		return topic.Partition(kafka.PartitionForKey(getKey(&entry), topic.PartitionCount))
	}
}

const (
	// targetFrameBytes is the size at which a Writer ends a frame.
	targetFrameBytes = 64 << 10
	bufferBytes      = targetFrameBytes + targetFrameBytes/8
)

// bufferPool is shared, because a process has a Writer for each task and few tasks run concurrently.
var bufferPool = sync.Pool{New: func() any { return new([bufferBytes]byte) }}

// Writer batches entries into frames for the partitions of one topic.
type Writer struct {
	topic  kafka.Topic
	outbox kafka.Outbox
	// openFrames is indexed by partition.
	openFrames [][]byte
}

func NewWriter(topic kafka.Topic) *Writer {
	return &Writer{topic: topic, openFrames: make([][]byte, topic.PartitionCount), outbox: kafka.Outbox{}}
}

// Write adds entry to the partition of key.
func (w *Writer) Write(key []byte, entry *Entry) {
	w.WriteToPartition(kafka.PartitionForKey(key, len(w.openFrames)), entry)
}

func (w *Writer) WriteToPartition(index int, entry *Entry) {
	if w.openFrames[index] == nil {
		w.openFrames[index] = bufferPool.Get().(*[bufferBytes]byte)[:0]
	}
	w.openFrames[index] = AppendEntry(w.openFrames[index], entry)
	if len(w.openFrames[index]) >= targetFrameBytes {
		w.closeFrame(index)
	}
}

func (w *Writer) Broadcast(entry *Entry) {
	for i := range w.openFrames {
		w.WriteToPartition(i, entry)
	}
}

// BroadcastPlanBarrier marks, in every partition, the start of the entries that are produced under generation.
func (w *Writer) BroadcastPlanBarrier(generation int64) {
	w.broadcastBarrier(KindPlanBarrier, generation)
}

// BroadcastSeal ends the topic, which the repartition of generation replaces. It first writes the barrier of the
// previous generation, because the topic's producers may have been paused before they wrote it.
func (w *Writer) BroadcastSeal(generation int64) {
	w.BroadcastPlanBarrier(generation - 1)
	w.broadcastBarrier(KindSeal, generation)
}

// broadcastBarrier writes the barrier as a frame of its own, so that a consumer can stop at its offset.
func (w *Writer) broadcastBarrier(kind Kind, generation int64) {
	w.closeFrames()
	w.Broadcast(&Entry{Kind: kind, TimeMicros: generation})
	w.closeFrames()
}

func (w *Writer) Flush(outbox kafka.Outbox) {
	w.closeFrames()
	for partition, records := range w.outbox {
		outbox[partition] = append(outbox[partition], records...)
	}
	clear(w.outbox)
}

func (w *Writer) closeFrames() {
	for i, frame := range w.openFrames {
		if len(frame) > 0 {
			w.closeFrame(i)
		}
	}
}

func (w *Writer) closeFrame(index int) {
	frame := w.openFrames[index]
	w.outbox.Add(w.topic.Partition(index), kafka.Record{Value: slices.Clone(frame)})
	if cap(frame) == bufferBytes {
		bufferPool.Put((*[bufferBytes]byte)(frame[:bufferBytes]))
	}
	w.openFrames[index] = nil
}
