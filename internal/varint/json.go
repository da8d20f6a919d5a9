package varint

import "unicode/utf8"

// AppendJSONString appends text as a JSON string, replacing invalid UTF-8 with U+FFFD. Unlike jsontext.AppendQuote,
// it writes every control character as \u00XX. The stored IDs of imported rows are hashes of this encoding.
func AppendJSONString[T string | []byte](dst []byte, text T) []byte {
	const hex = "0123456789abcdef"
	dst = append(dst, '"')
	copiedLength := 0
	for i := 0; i < len(text); {
		c := text[i]
		if c >= ' ' && c < utf8.RuneSelf && c != '"' && c != '\\' {
			i++
			continue
		}
		if c >= utf8.RuneSelf {
			if _, size := utf8.DecodeRuneInString(string(text[i:min(i+utf8.UTFMax, len(text))])); size > 1 {
				i += size
				continue
			}
		}
		dst = append(dst, text[copiedLength:i]...)
		switch {
		case c >= utf8.RuneSelf:
			dst = utf8.AppendRune(dst, utf8.RuneError)
		case c < ' ':
			dst = append(dst, '\\', 'u', '0', '0', hex[c>>4], hex[c&15])
		default:
			dst = append(dst, '\\', c)
		}
		i++
		copiedLength = i
	}
	return append(append(dst, text[copiedLength:]...), '"')
}
