package ingest

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/ingest/publisher"
	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/database/mysql"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

var errDisconnected = errors.New("disconnected")

// fakeTransaction updates one row of payTable, whose only column is its key. An empty key means no image.
type fakeTransaction struct {
	TransactionInfo
	oldKey, newKey string
}

func (tx *fakeTransaction) Info() *TransactionInfo     { return &tx.TransactionInfo }
func (tx *fakeTransaction) AppendID(dst []byte) []byte { return dst }
func (tx *fakeTransaction) HasRows() bool              { return tx.oldKey+tx.newKey != "" }

func (tx *fakeTransaction) IsBefore(position database.Position) bool {
	return position.Contains(newPosition(tx.Offset + 1))
}

func (tx *fakeTransaction) ReadChanges(visit func(RowChange) error) error {
	newImage := func(key string) (image *database.Values) {
		if key != "" {
			image = new(database.Values)
			image.Add([]byte(key))
		}
		return image
	}
	table := database.Table{TableName: payTable, Columns: []database.Column{{Name: "id"}}, Key: []int{0}}
	return visit(RowChange{database.NewRowEncoder(0, table), newImage(tx.oldKey), newImage(tx.newKey)})
}

// fakeSystem is the Connector, the ChangeStream and the Kafka producer of one capture. Each of its transactions
// occupies one offset. Receive fails with receiveErr, and the capture then drains transactions.
type fakeSystem struct {
	Connector
	ChangeStream
	transactions []*fakeTransaction
	receiveErr   error
	position     database.Position
	// writes describes each record and acknowledgement, in order.
	writes []string
}

func (f *fakeSystem) OpenStream(context.Context, StreamOptions) (ChangeStream, LogEnd, error) {
	return f, LogEnd{Position: newPosition(20), NowMicros: 1000}, nil
}

func (f *fakeSystem) String() string { return "fake" }
func (f *fakeSystem) CanResumeFrom(position database.Position) bool {
	return newPosition(20).Contains(position)
}
func (f *fakeSystem) SetStart(start database.Position) { f.position = start }
func (f *fakeSystem) Receive(context.Context) error    { return f.receiveErr }
func (f *fakeSystem) Ready() <-chan struct{}           { return nil }
func (f *fakeSystem) HasReached(position database.Position) bool {
	return f.position.Contains(position)
}
func (f *fakeSystem) GetPositions() (_, _ database.Position) { return f.position, f.position }
func (f *fakeSystem) Close()                                 {}

func (f *fakeSystem) ReadTransactions() iter.Seq2[Transaction, error] {
	return func(yield func(Transaction, error) bool) {
		for _, tx := range f.transactions {
			tx.Offset = f.position.(*mysql.Position).Offset
			f.position = newPosition(tx.Offset + 1)
			if !yield(tx, nil) {
				return
			}
		}
	}
}

func (f *fakeSystem) Acknowledge(position database.Position) {
	f.writes = append(f.writes, "acknowledge "+position.String())
}

func (f *fakeSystem) Produce(_ context.Context, outbox kafka.Outbox) error {
	for partition, records := range outbox {
		for _, record := range records {
			if partition.Topic == "status" {
				f.writes = append(f.writes, "checkpoint")
				continue
			}
			decoded, watermarks, err := new(change.Decoder).Decode(record.Value)
			switch {
			case err != nil:
				return err
			case decoded == nil:
				f.writes = append(f.writes, fmt.Sprint("watermark ", watermarks[0].TimeMicros))
			default:
				text := fmt.Sprintf("%c %s version=%v time=%d", decoded.Op, decoded.ID, decoded.Version, decoded.TimeMicros)
				f.writes = append(f.writes, text)
			}
		}
	}
	return nil
}

// runCapture runs one capture of source to its end, and waits for its writes.
func (f *fakeSystem) runCapture(t *testing.T, source *sourceState) (err error) {
	synctest.Test(t, func(t *testing.T) {
		catalog := topics.Catalog{Changes: kafka.Topic{Name: "changes", PartitionCount: 1}, Status: kafka.Topic{Name: "status"}}
		output := publisher.New(f, catalog.Changes, func(float64) {})
		go func() { assert.ErrorIs(t, output.Run(t.Context()), context.Canceled) }()
		desired := &shardConfig{db: &config.Database{Name: "db", URL: []config.Secret{""}}, connector: f}
		checkpoints := newCheckpointWriter(output, catalog)
		err = newCapture(desired, []*sourceState{source}, checkpoints, slog.New(slog.DiscardHandler)).run(t.Context())
		synctest.Wait()
	})
	return err
}

func newTransaction(commitTimeMicros int64, oldKey, newKey string, gaps ...Gap) *fakeTransaction {
	return &fakeTransaction{TransactionInfo{CommitTimeMicros: commitTimeMicros, Gaps: gaps}, oldKey, newKey}
}

func TestCaptureWritesChangesThenCheckpointThenWatermark(t *testing.T) {
	system := &fakeSystem{receiveErr: errDisconnected, transactions: []*fakeTransaction{
		newTransaction(300, "", "a"),
		newTransaction(200, "a", "a"),  // The server's clock stepped back.
		newTransaction(1e12, "a", "b"), // The session set a future timestamp, and updated the key.
		newTransaction(400, "b", ""),
	}}
	require.ErrorIs(t, system.runCapture(t, newStartedSource(t)), errDisconnected)
	assert.Equal(t, []string{
		"checkpoint", "watermark 100", "acknowledge binlog.1:10",
		"c shop.pay/a version=[300 1] time=300",
		"u shop.pay/a version=[301 1] time=300",
		"d shop.pay/a version=[302 1] time=300",
		"c shop.pay/b version=[302 1] time=300",
		"d shop.pay/b version=[400 1] time=400",
		"checkpoint", "watermark 400", "acknowledge binlog.1:14",
	}, system.writes)
}

func TestCaptureStallsWatermarkAtGap(t *testing.T) {
	for _, test := range []struct {
		name             string
		checkpointOffset uint64
		gaps             []Gap
		expectedErr      error
		expectedCause    string
	}{
		{"unlogged change", 10, []Gap{{Cause: "statement"}}, errDisconnected, "statement"},
		{"automatic snapshot", 10, []Gap{{Kind: GapBeforeStart, Cause: "XA"}}, ErrRestart, "XA"},
		{"checkpoint after the log's end", 30, nil, errDisconnected, "does not contain"},
	} {
		t.Run(test.name, func(t *testing.T) {
			source := newStartedSource(t)
			source.Processed, source.Resume = newPosition(test.checkpointOffset), newPosition(test.checkpointOffset)
			transactions := []*fakeTransaction{newTransaction(300, "", "", test.gaps...)}
			system := &fakeSystem{receiveErr: errDisconnected, transactions: transactions}
			require.ErrorIs(t, system.runCapture(t, source), test.expectedErr)
			assert.Contains(t, source.Cause, test.expectedCause)
			assert.EqualValues(t, 100, source.WatermarkMicros)
		})
	}
}

func TestCaptureSkipsPurgedLog(t *testing.T) {
	source := newStartedSource(t)
	require.ErrorIs(t, (&fakeSystem{receiveErr: ErrLogPurged}).runCapture(t, source), ErrRestart)
	assert.Equal(t, newPosition(20), source.Resume)
	assert.Equal(t, []openGap{{Table: allTables, Cause: ErrLogPurged.Error()}}, source.Gaps)
	assert.EqualValues(t, 100, source.WatermarkMicros)
}
