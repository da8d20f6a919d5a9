package main

import (
	"encoding/base64"
	"encoding/binary"
	"math/rand/v2"
	"strconv"
	"strings"
)

// textBuffer builds a row. It is several times as fast as fmt, which matters for 40,000,000 rows.
type textBuffer []byte

func (t textBuffer) appendString(s string) textBuffer { return append(t, s...) }
func (t textBuffer) appendUint(n uint64) textBuffer   { return strconv.AppendUint(t, n, 10) }
func (t textBuffer) appendHex(n uint64) textBuffer    { return strconv.AppendUint(t, n|1<<63, 16) }
func (t textBuffer) appendWord(random *rand.Rand) textBuffer {
	return t.appendString(titleWords[random.IntN(len(titleWords))])
}
func (t textBuffer) appendInt(n int64) textBuffer { return strconv.AppendInt(t, n, 10) }
func (t textBuffer) appendTwoDigits(n uint64) textBuffer {
	return append(t, byte('0'+n/10), byte('0'+n%10))
}
func (t textBuffer) appendHundredths(n uint64) textBuffer {
	return t.appendUint(n / 100).appendString(".").appendTwoDigits(n % 100)
}

var titleWords = strings.Fields(`
	amber bamboo blanket blue bottle bowl cable canvas case ceramic charger classic cotton cover cup denim desk
	double filter folding glass green holder jacket kettle kit lamp large leather light linen mat mini notebook
	oak organic pack pan pillow portable rack red rice scarf set shelf shirt silk slim small socks stand steel tea
	thermal towel travel tray umbrella walnut white winter wireless wool`)

func appendKey(dst []byte, keyNumber uint64) []byte {
	start := len(dst)
	dst = strconv.AppendUint(dst, 1e15+keyNumber, 10)
	dst[start] = 'E'
	return dst
}

// appendRow appends a change's row as JSON. The columns that the rule reads come first, so that a streaming parser can
// stop early.
func (w workload) appendRow(dst []byte, c *change) []byte {
	t := textBuffer(appendKey(textBuffer(dst).appendString(`{"id":`).appendUint(c.id).
		appendString(`,"order_no":"`), c.keyNumber))
	if c.hasWrongKey {
		t = t.appendString("X")
	}
	t = t.appendString(`","status":"`).appendString(c.status)
	bits := c.randomBits
	if w.tables[c.tableIndex].isInYuan {
		t = t.appendString(`","yuan":`)
		if c.fen < 0 {
			t = t.appendString("-")
		}
		t = t.appendHundredths(uint64(max(c.fen, -c.fen))).
			appendString(`,"currency":"CNY","account":"receivable:`).appendUint(bits % 90_000).
			appendString(`","direction":"credit","voucher_no":"`).appendHex(bits).
			appendString(`","memo":"Settlement of an order paid by wallet","operator":"settlement-service","period":`).
			appendUint(bits%12 + 1)
	} else {
		t = t.appendString(`","fen":`).appendInt(c.fen).
			appendString(`,"currency":"CNY","channel":"wallet","merchant_id":`).appendUint(bits % 90_000).
			appendString(`,"buyer_id":`).appendUint(bits >> 32).appendString(`,"trade_no":"`).appendHex(bits).
			appendString(`","subject":"Order of `).appendUint(bits%9 + 1).
			appendString(` items from the autumn catalogue","client_ip":"10.0.`).appendUint(bits >> 8 & 255).
			appendString(".").appendUint(bits & 255).appendString(`"`)
	}
	t = t.appendString(`,"written_ms":`).appendInt(c.time.UnixMilli())
	if w.lineItemCount > 0 {
		t = t.appendLineItems(w.lineItemCount, rand.New(rand.NewPCG(c.randomBits, c.id)))
	}
	return t.appendString("}")
}

// appendLineItems appends an order's line items. About half of their bytes are random.
func (t textBuffer) appendLineItems(count int, random *rand.Rand) textBuffer {
	t = t.appendString(`,"lines":[`)
	for range count {
		t = t.appendString(`{"sku":`).appendUint(random.Uint64N(1e12)).appendString(`,"title":"`).appendWord(random)
		for range 5 {
			t = t.appendString(" ").appendWord(random)
		}
		t = t.appendString(`","quantity":`).appendUint(1 + random.Uint64N(5)).
			appendString(`,"price":`).appendHundredths(random.Uint64N(100_000)).
			appendString(`,"tax":`).appendHundredths(random.Uint64N(10_000)).
			appendString(`,"gift":false,"image":"items/`).appendHex(random.Uint64()).appendHex(random.Uint64()).
			appendString(`.jpg","stock":{"depot":`).appendUint(random.Uint64N(400)).
			appendString(`,"lot":"`).appendHex(random.Uint64()).appendString(`"},"quote":"`)
		var token [32]byte
		for i := 0; i < len(token); i += 8 {
			binary.LittleEndian.PutUint64(token[i:], random.Uint64())
		}
		t = textBuffer(base64.StdEncoding.AppendEncode(t, token[:])).appendString(`"},`)
	}
	return t[:len(t)-1].appendString("]")
}
