package change

import (
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"tallygate/internal/varint"
)

func FuzzEnvelopeRoundTrip(f *testing.F) {
	f.Add("shop.pay/a%2F\"\\", "中\n\u2028", uint64(1<<64-1))
	f.Fuzz(func(t *testing.T, id, text string, version uint64) {
		var decoder Decoder
		_, _, _ = decoder.Decode([]byte(text)) // An earlier call must not affect the next.
		if id == "" || !utf8.ValidString(id) || !utf8.ValidString(text) {
			return
		}
		image := append(varint.AppendJSONString([]byte(`{"n":1.50,"text":`), text), '}')
		e := Envelope{Op: Create, ID: []byte(id), Version: Version{version, 7}, TimeMicros: 9, After: image, Table: text}
		c, _, err := decoder.Decode(e.AppendJSON(nil))
		require.NoError(t, err)
		require.Equal(t, string(image), string(decoder.AppendImage(nil, "after")))
		require.Equal(t, []any{id, e.Version, e.TimeMicros, text},
			[]any{string(c.ID), c.Version, c.TimeMicros, string(c.Table)})
		require.Nil(t, c.Before)
	})
}
