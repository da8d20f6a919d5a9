// Package charset converts text from MySQL's and MariaDB's character sets to UTF-8, exactly as the server does.
package charset

import (
	"encoding/base64"
	"fmt"
	"sync"
	"unicode/utf8"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	tidbcharset "github.com/pingcap/tidb/pkg/parser/charset"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/japanese"
	"golang.org/x/text/encoding/korean"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/encoding/traditionalchinese"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"
)

// BinaryCollation is the collation ID of a binary column.
const BinaryCollation = 63

// Decoder appends a column's stored bytes to dst as UTF-8. It is not safe for concurrent use.
type Decoder func(dst, stored []byte) []byte

// AppendUTF8 is the Decoder of text that needs no conversion.
func AppendUTF8(dst, stored []byte) []byte { return append(dst, stored...) }

// multiByteScheme describes the byte sequences of a multi-byte encoding.
type multiByteScheme struct {
	// getExtraBytes returns the size, minus 2, of the non-ASCII character at the start of text.
	getExtraBytes func(text []byte) int
	// isTrailByte reports whether b is valid as the last byte of a character.
	isTrailByte func(b byte) bool
}

var (
	shiftJIS = &multiByteScheme{
		func(text []byte) int { return -toInt(text[0] >= 0xa1 && text[0] <= 0xdf) },
		func(b byte) bool { return b >= 0x40 && b <= 0xfc && b != 0x7f },
	}
	eucJP = &multiByteScheme{
		func(text []byte) int { return toInt(text[0] == 0x8f) },
		func(b byte) bool { return b >= 0xa1 && b <= 0xfe },
	}
	gb18030 = &multiByteScheme{
		func(text []byte) int { return 2 * toInt(len(text) > 1 && text[1] < 0x40) },
		func(b byte) bool { return b >= 0x40 && b <= 0xfe && b != 0x7f },
	}
	big5 = &multiByteScheme{
		func([]byte) int { return 0 },
		func(b byte) bool { return b >= 0x40 && b <= 0x7e || b >= 0xa1 && b <= 0xfe },
	}
)

func toInt(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

// These map each of the server's character sets to its base encoding, which is the closest one in x/text.
var (
	singleByteCharsets = map[string]*charmap.Charmap{
		"latin1": charmap.Windows1252, "latin2": charmap.ISO8859_2, "latin5": charmap.ISO8859_9,
		"latin7": charmap.ISO8859_13, "cp1250": charmap.Windows1250, "cp1251": charmap.Windows1251,
		"cp1256": charmap.Windows1256, "cp1257": charmap.Windows1257, "cp850": charmap.CodePage850,
		"cp852": charmap.CodePage852, "cp866": charmap.CodePage866, "keybcs2": charmap.CodePage437,
		"greek": charmap.ISO8859_7, "hebrew": charmap.ISO8859_8, "koi8r": charmap.KOI8R, "koi8u": charmap.KOI8U,
		"macroman": charmap.Macintosh, "macce": charmap.Macintosh, "tis620": charmap.Windows874,
		"geostd8": charmap.Windows1252, "armscii8": charmap.ISO8859_1, "dec8": charmap.ISO8859_1,
		"hp8": charmap.ISO8859_1, "swe7": charmap.ISO8859_1,
	}
	multiByteCharsets = map[string]struct {
		base encoding.Encoding
		// scheme is nil if the character set has no overrides.
		scheme *multiByteScheme
	}{
		"sjis": {japanese.ShiftJIS, shiftJIS}, "cp932": {japanese.ShiftJIS, shiftJIS},
		"ujis": {japanese.EUCJP, eucJP}, "eucjpms": {japanese.EUCJP, eucJP},
		"gb2312": {simplifiedchinese.GBK, gb18030}, "gb18030": {simplifiedchinese.GB18030, gb18030},
		"gbk": {base: simplifiedchinese.GBK}, "big5": {traditionalchinese.Big5, big5}, "euckr": {base: korean.EUCKR},
		"ucs2":    {base: unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)},
		"utf16":   {base: unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)},
		"utf16le": {base: unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)},
		"utf32":   {base: utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)},
	}
)

// getOverrides expands overrideRuns to one entry per code.
var getOverrides = sync.OnceValue(func() map[string]map[uint32]rune {
	overrides := map[string]map[uint32]rune{}
	for name, runs := range overrideRuns {
		overrides[name] = map[uint32]rune{}
		scheme := multiByteCharsets[name].scheme
		for code, characters := range runs {
			for _, character := range characters {
				overrides[name][code] = character
				for code++; scheme != nil && !scheme.isTrailByte(byte(code)); {
					code++
				}
			}
		}
	}
	return overrides
})

// NewDecoder returns the Decoder for collationID. That of BinaryCollation encodes base64.
func NewDecoder(collationID int) (Decoder, error) {
	name := getCharsetName(collationID)
	switch name {
	case "binary":
		return base64.StdEncoding.AppendEncode, nil
	case "utf8", "utf8mb3", "utf8mb4", "ascii":
		return AppendUTF8, nil
	}
	if base, ok := singleByteCharsets[name]; ok {
		return newSingleByteDecoder(base, getOverrides()[name]), nil
	}
	charset, ok := multiByteCharsets[name]
	if !ok {
		return nil, fmt.Errorf("unsupported character set (%s): convert the column to utf8mb4", name)
	}
	transformer := charset.base.NewDecoder()
	decodeBase := func(dst, stored []byte) []byte {
		dst, _, _ = transform.Append(transformer, dst, stored) // Invalid input becomes U+FFFD, not an error.
		return dst
	}
	if charset.scheme == nil {
		return decodeBase, nil
	}
	return charset.scheme.applyOverrides(decodeBase, getOverrides()[name]), nil
}

func newSingleByteDecoder(base *charmap.Charmap, overrides map[uint32]rune) Decoder {
	var characters [256]rune
	for code := range characters {
		character, isOverridden := overrides[uint32(code)]
		if !isOverridden {
			character = base.DecodeByte(byte(code))
		}
		if character == utf8.RuneError && code < 0xa0 {
			character = rune(code) // The server maps these unassigned codes to the C1 control characters.
		}
		characters[code] = character
	}
	return func(dst, stored []byte) []byte {
		for _, code := range stored {
			dst = utf8.AppendRune(dst, characters[code])
		}
		return dst
	}
}

func (s *multiByteScheme) applyOverrides(decodeBase Decoder, overrides map[uint32]rune) Decoder {
	return func(dst, stored []byte) []byte {
		decodedEnd := 0
		for start, end := 0, 1; start < len(stored); start, end = end, end+1 {
			if stored[start] < utf8.RuneSelf {
				continue
			}
			end = min(start+2+s.getExtraBytes(stored[start:]), len(stored))
			if character, ok := overrides[uint32(gomysql.BFixedLengthInt(stored[start:end]))]; ok {
				dst, decodedEnd = utf8.AppendRune(decodeBase(dst, stored[decodedEnd:start]), character), end
			}
		}
		return decodeBase(dst, stored[decodedEnd:])
	}
}

// getCharsetName extends TiDB's collation table with the IDs of recent MySQL versions and of MariaDB.
func getCharsetName(collationID int) string {
	unicodeCharsets := [...]string{"utf8mb3", "utf8mb4", "ucs2", "utf16", "utf32"}
	switch {
	case collationID >= 255 && collationID <= 323:
		return "utf8mb4"
	case collationID >= 576 && collationID < 736: // MariaDB's language-specific collations
		return unicodeCharsets[(collationID-576)/32]
	case collationID >= 1024 && collationID < 2048: // MariaDB's NO PAD variants
		return getCharsetName(collationID - 1024)
	case collationID >= 2048 && collationID < 3328: // MariaDB's UCA 14 collations
		return unicodeCharsets[(collationID-2048)/256]
	}
	if collation, err := tidbcharset.GetCollationByID(collationID); err == nil {
		return collation.CharsetName
	}
	return fmt.Sprintf("collation %d", collationID)
}
