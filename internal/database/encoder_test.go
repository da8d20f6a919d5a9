package database

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newValues(texts ...string) *Values {
	values := new(Values)
	for _, text := range texts {
		values.Add(append(values.Buffer(), text...))
	}
	return values
}

var paymentTable = Table{
	TableName: TableName{"shop", "payment"},
	Columns:   []Column{{Name: "id", IsNumeric: true}, {Name: "memo"}, {Name: "no"}},
	Key:       []int{2, 0},
}

func TestOversizedRowOmitsLargestColumn(t *testing.T) {
	encodeRow := func(memoBytes int) string {
		return string(NewRowEncoder(0, paymentTable).AppendJSON(nil, newValues("7", strings.Repeat("m", memoBytes), "A")))
	}
	maxMemoBytes := MaxImageBytes - len(encodeRow(0))
	require.Len(t, encodeRow(maxMemoBytes), MaxImageBytes)
	require.Equal(t, `{"id":7,"no":"A"}`, encodeRow(maxMemoBytes+1))
}

func TestRowIDHasShardTableAndEscapedKey(t *testing.T) {
	for shard, expected := range []string{"shop.payment/a%2Fb/7", "1:shop.payment/a%2Fb/7"} {
		assert.Equal(t, expected, string(NewRowEncoder(shard, paymentTable).AppendID(nil, newValues("7", "", "a/b"))))
	}
}
