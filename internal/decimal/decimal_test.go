package decimal

import (
	"flag"
	"fmt"
	"math/big"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var pairCount = flag.Int("pairs", 5000, "the number of random operand pairs")

func mustSucceed(n Number, err error) Number {
	if err != nil {
		panic(err)
	}
	return n
}

func parseRational(text string) *big.Rat {
	r, _ := new(big.Rat).SetString(text)
	return r
}

func generateNumberText(random *rand.Rand) string {
	edgeCases := []string{
		"0", "-0.00", "9223372036854775807", "-9223372036854775808", "-1", "1e20", "0.000000000000000001",
	}
	if random.IntN(5) == 0 {
		return edgeCases[random.IntN(len(edgeCases))]
	}
	text := fmt.Sprint(random.Int64() >> random.IntN(64) * int64(1-2*random.IntN(2)))
	if random.IntN(2) == 0 {
		text += fmt.Sprintf(".%0*d", random.IntN(21), random.IntN(1000))
	}
	return text
}

func TestArithmeticAgreesWithRationals(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range *pairCount {
		x, y := generateNumberText(random), generateNumberText(random)
		a, b := mustSucceed(Parse(x)), mustSucceed(Parse(y))
		rationalA, rationalB := parseRational(x), parseRational(y)
		assertEqual := func(op string, expected *big.Rat, actual Number) {
			if expected.Cmp(parseRational(actual.String())) != 0 {
				t.Fatalf("%s %s %s = %s, expected %s", x, op, y, actual, expected.FloatString(40))
			}
		}
		assertEqual("+", new(big.Rat).Add(rationalA, rationalB), a.Add(b))
		assertEqual("-", new(big.Rat).Sub(rationalA, rationalB), a.Sub(b))
		product := mustSucceed(a.Mul(b))
		assertEqual("*", new(big.Rat).Mul(rationalA, rationalB), product)
		require.Equal(t, rationalA.Cmp(rationalB), a.Cmp(b))
		require.Equal(t, a.TrimZeros().String(), a.Add(b).Sub(b).TrimZeros().String())
		if b.Sign() != 0 {
			assertEqual("* and /", rationalA, mustSucceed(product.Div(b)))
			quotient := new(big.Rat).Quo(rationalA, rationalB)
			quotient.SetInt(new(big.Int).Quo(quotient.Num(), quotient.Denom()))
			assertEqual("%", quotient.Sub(rationalA, quotient.Mul(quotient, rationalB)), mustSucceed(a.Mod(b)))
		}
	}
}

func TestScaleAndRounding(t *testing.T) {
	parse := func(text string) Number { return mustSucceed(Parse(text)) }
	require.Equal(t, "-30.00", parse("70").Sub(parse("100.00")).String())
	require.Equal(t, "-0.05", parse("-5").Add(parse("4.95")).String())
	require.Equal(t, "12.99", mustSucceed(parse("1299").Div(parse("100"))).String())
	require.Equal(t, "0."+strings.Repeat("3", QuotientDigits), mustSucceed(parse("1").Div(parse("3"))).String())
	require.Equal(t, "-2.35", mustSucceed(parse("-2.345").Round(2)).String())
	require.Equal(t, "0.01", mustSucceed(parse("0.005").Round(2)).String())
	require.Equal(t, "0.00", mustSucceed(parse("-0.0004").Round(2)).String())
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"1.50", "-", ".", "1e999999", "NaN", "inf", "1..2", ".-5", "0e5", "1,5"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if n, err := Parse(text); err == nil {
			require.NotNil(t, parseRational(text), "accepted %q", text)
			require.Zero(t, parseRational(text).Cmp(parseRational(n.String())))
		}
	})
}
