//go:build real

package ingest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each character set has a table with one row, which holds all its characters in the Basic Multilingual Plane.
func TestCharsetDecodingMatchesServer(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL(`CREATE TABLE bytes (b VARBINARY(1));
			CREATE TABLE codes (size INT, code VARBINARY(4), PRIMARY KEY (size, code))`)
		f.insertRows("bytes", 256, "CHAR(i - 1)")
		f.runSQL(`INSERT INTO codes SELECT 1, b FROM bytes;
			INSERT INTO codes SELECT 2, CONCAT(x.b, y.b) FROM bytes x, bytes y WHERE x.b > x'7f';
			INSERT INTO codes SELECT 3, CONCAT(x'8f', x.b, y.b) FROM bytes x, bytes y WHERE x.b > x'a0' AND y.b > x'a0';
			INSERT INTO codes SELECT 4, CONCAT(w.b, x.d, y.b, z.d) FROM bytes w, digits x, bytes y, digits z
				WHERE w.b BETWEEN x'81' AND x'84' AND y.b > x'80'`)
		codes := map[string][][]string{} // (hexadecimal code, character) pairs, by character set
		charsets := f.runSQL(`SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.CHARACTER_SETS
			WHERE CHARACTER_SET_NAME NOT RLIKE '^(utf|ucs|binary)'`)
		for _, charset := range charsets {
			name, maxBytes := charset[0], charset[1]
			codes[name] = f.runSQL(`SELECT HEX(code), CONVERT(c USING utf8mb4)
				FROM (SELECT code, CONVERT(code USING %s) AS c FROM codes WHERE size <= %s) t
				WHERE CHAR_LENGTH(c) = 1 AND CAST(c AS BINARY) = code
					AND HEX(CONVERT(c USING utf8mb4)) NOT IN ('', '3F', 'EFBFBD')`, name, maxBytes)
			var stored strings.Builder
			for _, code := range codes[name] {
				stored.WriteString(code[0])
			}
			f.runSQL(`CREATE TABLE in_%s (id INT PRIMARY KEY, text MEDIUMTEXT CHARACTER SET %[1]s);
				INSERT INTO in_%[1]s VALUES (1, _%[1]s x'%s')`, name, stored.String())
		}
		f.startCapture("in_*")
		for name := range codes {
			f.runSQL("INSERT INTO in_%s SELECT 2, text FROM in_%[1]s", name)
		}
		f.waitForCatchUp("pay")
		require.Greater(t, len(codes), 30)
		require.Len(t, f.changes, 2*len(codes))
		for _, change := range f.changes {
			name := strings.TrimPrefix(change.Source.Table, "in_")
			decoded := slices.Concat([]rune(decodeColumns(t, change.After)["text"]), []rune{0})
			var mismatches []string
			for i, code := range codes[name] {
				if actual := decoded[min(i, len(decoded)-1)]; string(actual) != code[1] {
					mismatches = append(mismatches, fmt.Sprintf("%s is %U; expected %U", code[0], actual, []rune(code[1])[0]))
				}
			}
			assert.Empty(t, mismatches[:min(20, len(mismatches))], "%s, op %s: %d mismatches", name, change.Op, len(mismatches))
		}
	})
}
