// Package decimal implements exact decimal arithmetic.
//
// A value of up to 18 digits is a scaled int64, whose operations do not allocate. Larger values use apd.
package decimal

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"strconv"
	"strings"

	"github.com/cockroachdb/apd/v3"
)

// MaxDigits limits a number's precision and exponent, which bounds the cost of arithmetic on untrusted input.
const MaxDigits = 1000

// smallDigits is the number of digits that always fit an int64.
const smallDigits = 18

// Number is an immutable decimal. The zero value is 0. It preserves its scale: 10.00 is formatted as 10.00.
type Number struct {
	coefficient int64
	scale       int32        // 0 to smallDigits
	big         *apd.Decimal // nil if coefficient and scale hold the value
}

func FromInt(i int64) Number { return Number{coefficient: i} }

// Parse parses a decimal such as -12.50 or 1e3.
func Parse[T string | []byte](text T) (Number, error) {
	if n, ok := parseSmall(text); ok {
		return n, nil
	}
	if len(text) > MaxDigits {
		return Number{}, errTooManyDigits
	}
	d, _, err := apd.NewFromString(string(text))
	// apd accepts a sign after the point, as in ".-5".
	hasMisplacedSign := strings.Contains(string(text), ".-") || strings.Contains(string(text), ".+")
	if err != nil || d.Form != apd.Finite || hasMisplacedSign {
		return Number{}, fmt.Errorf("%q is not a number", text)
	}
	return fromBigChecked(d)
}

var errTooManyDigits = fmt.Errorf("a number has more than %d digits", MaxDigits)

func parseSmall[T string | []byte](text T) (n Number, ok bool) {
	start, pointIndex, digitCount := 0, -1, 0
	if len(text) > 0 && text[0] == '-' {
		start = 1
	}
	for i := start; i < len(text); i++ {
		switch c := text[i]; {
		case c >= '0' && c <= '9':
			n.coefficient = n.coefficient*10 + int64(c-'0')
			digitCount++
		case c == '.' && pointIndex < 0:
			pointIndex = i
		default:
			return n, false
		}
	}
	if pointIndex >= 0 {
		n.scale = int32(len(text) - pointIndex - 1)
	}
	if start == 1 {
		n.coefficient = -n.coefficient
	}
	return n, digitCount > 0 && digitCount <= smallDigits
}

func fromBigChecked(d *apd.Decimal) (Number, error) {
	if d.NumDigits() > MaxDigits || d.Exponent > MaxDigits || d.Exponent < -MaxDigits {
		return Number{}, errTooManyDigits
	}
	return fromBig(d), nil
}

// fromBig takes ownership of d, and uses the int64 representation if d fits it.
func fromBig(d *apd.Decimal) Number {
	if d.IsZero() {
		d.Negative, d.Exponent = false, min(d.Exponent, 0)
	}
	if d.Exponent > 0 || d.Exponent < -smallDigits || !d.Coeff.IsInt64() {
		return Number{big: d}
	}
	n := Number{coefficient: d.Coeff.Int64(), scale: -d.Exponent}
	if d.Negative {
		n.coefficient = -n.coefficient
	}
	return n
}

func (n Number) toBig() *apd.Decimal {
	if n.big != nil {
		return n.big
	}
	return apd.New(n.coefficient, -n.scale)
}

// AsInt64 returns n if its scale is 0 and it fits an int64.
func (n Number) AsInt64() (int64, bool) { return n.coefficient, n.big == nil && n.scale == 0 }

// ToInt64 returns n if its value is an integer that fits an int64, such as 7.00.
func (n Number) ToInt64() (int64, bool) {
	if n.big != nil {
		i, err := n.big.Int64()
		return i, err == nil
	}
	return n.TrimZeros().AsInt64()
}

// TrimZeros removes trailing zeros from the fraction, so that equal numbers have the same text.
func (n Number) TrimZeros() Number {
	if n.big != nil {
		d, _ := new(apd.Decimal).Reduce(n.big)
		return fromBig(d)
	}
	for n.scale > 0 && n.coefficient%10 == 0 {
		n.coefficient /= 10
		n.scale--
	}
	return n
}

// Append appends n in plain notation.
func (n Number) Append(dst []byte) []byte {
	if n.big != nil {
		return n.big.Append(dst, 'f')
	}
	if n.scale == 0 {
		return strconv.AppendInt(dst, n.coefficient, 10)
	}
	magnitude, unit := uint64(n.coefficient), uint64(powersOfTen[n.scale])
	if n.coefficient < 0 {
		dst, magnitude = append(dst, '-'), -magnitude
	}
	dst = strconv.AppendUint(dst, magnitude/unit, 10)
	pointIndex := len(dst)
	dst = strconv.AppendUint(dst, unit+magnitude%unit, 10) // The leading 1 preserves the fraction's leading zeros.
	dst[pointIndex] = '.'
	return dst
}

func (n Number) String() string { return string(n.Append(nil)) }

// MarshalText encodes n as a string, so that JSON decoders do not convert it to a float.
func (n Number) MarshalText() ([]byte, error) { return n.Append(nil), nil }

func (n *Number) UnmarshalText(text []byte) (err error) {
	*n, err = Parse(text)
	return err
}

// QuotientDigits is the precision of a non-terminating quotient, such as 1/3.
const QuotientDigits = 40

var powersOfTen = [smallDigits + 1]int64{
	1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18,
}

var errDivisionByZero = errors.New("division by zero")

// multiplyChecked returns a * b, and whether it fits an int64.
func multiplyChecked(a, b int64) (int64, bool) {
	hi, lo := bits.Mul64(uint64(max(a, -a)), uint64(max(b, -b)))
	return a * b, hi == 0 && lo <= math.MaxInt64
}

// alignScales returns both coefficients at one scale, if they fit.
func alignScales(a, b Number) (x, y int64, scale int32, ok bool) {
	switch {
	case a.big != nil || b.big != nil:
		return 0, 0, 0, false
	case a.scale == b.scale:
		return a.coefficient, b.coefficient, a.scale, true
	case a.scale < b.scale:
		x, ok = multiplyChecked(a.coefficient, powersOfTen[b.scale-a.scale])
		return x, b.coefficient, b.scale, ok
	default:
		y, ok = multiplyChecked(b.coefficient, powersOfTen[a.scale-b.scale])
		return a.coefficient, y, a.scale, ok
	}
}

// Cmp orders n and other by value: 10 equals 10.00.
func (n Number) Cmp(other Number) int {
	if x, y, _, ok := alignScales(n, other); ok {
		return cmp.Compare(x, y)
	}
	return n.toBig().Cmp(other.toBig())
}

// Sign returns -1, 0 or 1.
func (n Number) Sign() int { return n.Cmp(Number{}) }

func (n Number) Add(other Number) Number {
	if x, y, scale, ok := alignScales(n, other); ok {
		if sum := x + y; (sum > x) == (y > 0) {
			return Number{coefficient: sum, scale: scale}
		}
	}
	d := new(apd.Decimal)
	_, _ = apd.BaseContext.Add(d, n.toBig(), other.toBig()) // It fails only far beyond MaxDigits.
	return fromBig(d)
}

func (n Number) Neg() Number {
	if n.big == nil && n.coefficient != math.MinInt64 {
		return Number{coefficient: -n.coefficient, scale: n.scale}
	}
	return fromBig(new(apd.Decimal).Neg(n.toBig()))
}

func (n Number) Sub(other Number) Number { return n.Add(other.Neg()) }

func (n Number) Abs() Number {
	if n.Sign() < 0 {
		return n.Neg()
	}
	return n
}

func (n Number) Mul(other Number) (Number, error) {
	if n.big == nil && other.big == nil && n.scale+other.scale <= smallDigits {
		if product, ok := multiplyChecked(n.coefficient, other.coefficient); ok {
			return Number{coefficient: product, scale: n.scale + other.scale}, nil
		}
	}
	return n.applyOperation((*apd.Context).Mul, 0, other)
}

// Div returns n / other at the smallest exact scale, or rounded to QuotientDigits if it is non-terminating.
func (n Number) Div(other Number) (Number, error) {
	if other.Sign() == 0 {
		return Number{}, errDivisionByZero
	}
	x, y, _, ok := alignScales(n, other)
	for scale := int32(0); ok && scale <= smallDigits && x != math.MinInt64; scale++ {
		if x%y == 0 {
			return Number{coefficient: x / y, scale: scale}, nil
		}
		x, ok = multiplyChecked(x, 10)
	}
	// A terminating quotient fits exactPrecision, since each factor 2 of the divisor adds at most one digit.
	exactPrecision := uint32(n.toBig().NumDigits() + 4*other.toBig().NumDigits())
	d := new(apd.Decimal)
	condition, err := apd.BaseContext.WithPrecision(exactPrecision).Quo(d, n.toBig(), other.toBig())
	if err == nil && !condition.Inexact() {
		d.Reduce(d)
		return fromBigChecked(d)
	}
	return n.applyOperation((*apd.Context).Quo, QuotientDigits, other)
}

// Mod returns the remainder of n / other, with the sign of n.
func (n Number) Mod(other Number) (Number, error) {
	if other.Sign() == 0 {
		return Number{}, errDivisionByZero
	}
	if x, y, scale, ok := alignScales(n, other); ok {
		return Number{coefficient: x % y, scale: scale}, nil
	}
	return n.applyOperation((*apd.Context).Rem, 4*MaxDigits, other)
}

// Round rounds to scale fractional digits, with ties away from zero.
func (n Number) Round(scale int64) (Number, error) {
	if max(scale, -scale) > MaxDigits {
		return Number{}, errTooManyDigits
	}
	d := new(apd.Decimal)
	if _, err := apd.BaseContext.WithPrecision(4*MaxDigits).Quantize(d, n.toBig(), int32(-scale)); err != nil {
		return Number{}, err
	}
	return fromBigChecked(d)
}

type operation func(c *apd.Context, result, x, y *apd.Decimal) (apd.Condition, error)

func (n Number) applyOperation(op operation, precision uint32, other Number) (Number, error) {
	d := new(apd.Decimal)
	if _, err := op(apd.BaseContext.WithPrecision(precision), d, n.toBig(), other.toBig()); err != nil {
		return Number{}, err
	}
	return fromBigChecked(d)
}
