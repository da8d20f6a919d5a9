package expr

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAppendKeyFastPathMatchesInterpreter(t *testing.T) {
	formatKey := func(source string, row Row) string {
		p, err := Compile(source, Options{})
		require.NoError(t, err)
		key, err := p.AppendKey([]byte("prefix "), &Scope{Row: row})
		return fmt.Sprint(string(key), " ", err)
	}
	for _, value := range []string{
		`7`, `7.00`, `-0.0`, `1e3`, `1.50`, `123456789012345678901234567890`, `1e999999`,
		`"7.0"`, `"a\"\u00e9"`, `""`, `null`, `true`, `[1, "b"]`, `{}`,
		`"` + strings.Repeat("k", MaxKeyBytes) + `"`, `"` + strings.Repeat("k", MaxKeyBytes+1) + `"`,
	} {
		parsed := parseRow(t, `{"a": `+value+`}`)
		encoded, _ := EncodedRow(nil).CopyField(parsed, "a")
		for _, row := range []Row{parsed, &encoded} {
			require.Equal(t, formatKey("true ? row.a : 0", row), formatKey("row.a", row), value)
			require.Equal(t, formatKey("true ? [row.a] : []", row), formatKey("[row.a]", row), value)
		}
	}
	require.Equal(t, "prefix 7 <nil>", formatKey("row.a", parseRow(t, `{"a": 7.00}`)))
}
