package codec

import (
	"bytes"
	"encoding/json"
	"encoding/json/jsontext"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var seedTexts = []string{
	`{"a":[1,-0.5e+3,true,false,null,{}],"b\u0062":"x\n\"y\" and a long tail 对账","a":[]}`, " \t{ \"a\" : 1 }\r\n",
	`["\ud83d\ude00", "\ud800", "\udc00x", {"\\": ["\/"], "": 0}, 18446744073709551616, 1E-400]`,
	``, `NaN`, `{"a":1.2.3}`, `01`, `-`, `1.`, `1e`, `1.e3`, `-e1`, `+1`, `[1,]`, `{"a":1,}`, `{a:1}`, `tru`,
	`"\x"`, `"\u12g4"`, "\"tab\there, in the middle\"", "\"not UTF-8 \xff in the middle\"", `{} {}`, "\ufeff{}",
	`"unclosed and long`, "[1\x00]",
}

// assertTokensEqual compares value with the next tokens of reference.
func assertTokensEqual(t *testing.T, reference *jsontext.Decoder, value Value) {
	token, err := reference.ReadToken()
	require.NoError(t, err)
	kind := value.Kind()
	tokenKinds := map[Kind]string{Null: "n", Bool: "tf", Integer: "0", Decimal: "0", String: `"`, List: "[", Object: "{"}
	require.Contains(t, tokenKinds[kind], string(rune(token.Kind())))
	if kind < List {
		require.Equal(t, token.String(), string(value.Text()))
		require.Equal(t, kind == Decimal, kind.IsNumber() && strings.ContainsAny(token.String(), ".eE"))
		return
	}
	for child := range value.Children() {
		if kind == Object {
			name, err := reference.ReadToken()
			require.NoError(t, err)
			require.Equal(t, name.String(), string(child.Name()))
		}
		assertTokensEqual(t, reference, child)
	}
	token, err = reference.ReadToken()
	require.NoError(t, err)
	require.Contains(t, "]}", token.String())
}

// assertAgreesWithJSONText checks the validity and the values of text, of its rendering and of a copy by Builder.
func assertAgreesWithJSONText(t *testing.T, decoder *JSONDecoder, text []byte) (isValid bool) {
	root, err := decoder.Parse(text)
	if err != nil && strings.Contains(err.Error(), "levels of nesting") {
		return false
	}
	// AllowInvalidUTF8 is for escaped unpaired surrogates, which RFC 8259 allows. utf8.Valid checks the raw bytes.
	options := []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
	require.Equal(t, jsontext.Value(text).IsValid(options...) && utf8.Valid(text), err == nil, "%q: %v", text, err)
	if err != nil {
		return false
	}
	var compact bytes.Buffer
	require.NoError(t, json.Compact(&compact, text))
	require.Equal(t, compact.String(), string(root.AppendJSON(nil)))

	copied := new(Builder).AddCopy(nil, root)
	assertTokensEqual(t, jsontext.NewDecoder(bytes.NewReader(text), options...), root)
	assertTokensEqual(t, jsontext.NewDecoder(bytes.NewReader(text), options...), copied)
	assertTokensEqual(t, jsontext.NewDecoder(bytes.NewReader(copied.AppendJSON(nil)), options...), root)
	return true
}

func FuzzJSONDecoderAgreesWithJSONText(f *testing.F) {
	for _, text := range seedTexts {
		f.Add([]byte(text))
	}
	var decoder JSONDecoder
	f.Fuzz(func(t *testing.T, text []byte) { assertAgreesWithJSONText(t, &decoder, text) })
}

func TestJSONDecoderAgreesWithJSONTextOnMutatedInput(t *testing.T) {
	const alphabet = "{}[],:\"\\ \t\n0123456789.-+eEuntf/d8\x00\x7f\xc3\xa9"
	var decoder JSONDecoder
	random, validCount := rand.New(rand.NewPCG(1, 1)), 0
	for range 10_000 {
		text := []byte(seedTexts[random.IntN(3)])
		for range 1 + random.IntN(2) {
			text[random.IntN(len(text))] = alphabet[random.IntN(len(alphabet))]
		}
		if assertAgreesWithJSONText(t, &decoder, text) {
			validCount++
		}
	}
	require.Greater(t, validCount, 500)
}

func nestLists(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

func TestParseErrorNamesReasonAndOffset(t *testing.T) {
	for _, test := range []struct {
		text, expectedError string
		isValidIfLenient    bool
	}{
		{`{"a":NaN}`, "expected a value at byte 5", false},
		{`{"a":1.2.3}`, "expected a comma or a closing bracket at byte 8", false},
		{`{"a":1.}`, "expected a digit at byte 7", false},
		{`{a:1}`, "expected a quoted name at byte 1", false},
		{`{"a" 1}`, "expected a colon at byte 5", false},
		{`"\x"`, "invalid escape in a string at byte 1", false},
		{`"unclosed`, "unexpected end of input at byte 9", false},
		{`{} {}`, "unexpected data after the value at byte 3", false},
		{"{\"a\tb\":1}", "control character in a string at byte 3", true},
		{"\"\xff\"", "invalid UTF-8 in a string at byte 1", true},
		{nestLists(maxDepth + 1), "more than 128 levels of nesting at byte 128", true},
		{nestLists(maxLenientDepth), "more than 128 levels of nesting at byte 128", true},
		{nestLists(1_000_000), "more than 128 levels of nesting at byte 128", false},
		{"[" + strings.Repeat("0,", maxValueCount) + "0]", "more than 1048576 values at byte 2097151", true},
	} {
		root, err := ParseJSON([]byte(test.text))
		assert.EqualError(t, err, test.expectedError)
		assert.False(t, root.Exists())
		_, err = (&JSONDecoder{IsLenient: true}).Parse([]byte(test.text))
		assert.Equal(t, test.isValidIfLenient, err == nil, "%.40q: %v", test.text, err)
	}
	_, err := ParseJSON([]byte(nestLists(maxDepth)))
	require.NoError(t, err)
}

var benchmarkRecord = []byte(`{"Id":"6c62272e07bb014262b821756295c58d","Name":"Service A","Timestamp":1790003600,` +
	`"Start":1790000000,"End":1790003600,"Price":1234.56,"Currency":"CNY","Quantity":1234,"Region":"cn-shanghai-1",` +
	`"Resource":"projects/123456/instances/vm-07bb0142","Billable":true,"Lines":[{"Sku":"SKU-07BB0142","Units":12}]}`)

func BenchmarkParse(b *testing.B) {
	var decoder JSONDecoder
	for b.Loop() {
		if _, err := decoder.Parse(benchmarkRecord); err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkJSONTextReadToken is the baseline for BenchmarkParse.
func BenchmarkJSONTextReadToken(b *testing.B) {
	var (
		decoder jsontext.Decoder
		input   bytes.Buffer
	)
	for b.Loop() {
		input.Write(benchmarkRecord)
		decoder.Reset(&input, jsontext.AllowDuplicateNames(true))
		for err := error(nil); err == nil; {
			_, err = decoder.ReadToken()
		}
	}
}
