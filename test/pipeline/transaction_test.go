//go:build real

package pipeline_test

import (
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// transactionalProducer writes Kafka transactions, one at a time.
type transactionalProducer struct {
	fixture *fixture
	client  *kgo.Client
}

func (f *fixture) newTransactionalProducer() transactionalProducer {
	return transactionalProducer{f,
		f.kafka.NewClient(f, kgo.TransactionalID(f.prefix), kgo.TransactionTimeout(servers.DefaultTimeout))}
}

func (p transactionalProducer) beginTransaction(records ...*kgo.Record) {
	require.NoError(p.fixture, p.client.BeginTransaction())
	p.produceRecords(records...)
}

func (p transactionalProducer) produceRecords(records ...*kgo.Record) {
	require.NoError(p.fixture, p.client.ProduceSync(p.fixture.Context(), records...).FirstErr())
}

func (p transactionalProducer) endTransaction(outcome kgo.TransactionEndTry) {
	require.NoError(p.fixture, p.client.EndTransaction(p.fixture.Context(), outcome))
}
