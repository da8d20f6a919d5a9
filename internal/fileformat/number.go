package fileformat

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/width"

	"tallygate/internal/decimal"
)

const asciiDigits = "0123456789"

// The message of each error continues a sentence that starts with the cell's text.
var (
	errNotNumber = errors.New("is not a number")
	errAmbiguous = errors.New(`has an ambiguous decimal separator: set the source's decimal_mark to "." or ","`)
	errRounded   = errors.New("may have lost digits in a spreadsheet: export the column with all its digits")
)

var (
	// groupingReplacer normalizes grouping separators for groupedPattern, which accepts Western and Indian grouping.
	groupingReplacer  = strings.NewReplacer(",", "_", ".", "_", " ", "_", "\u00a0", "_", "\u202f", "_", "'", "_", "’", "_")
	groupedPattern    = regexp.MustCompile(`^(\d*|[1-9]\d{0,2}(_\d{3})+|[1-9]\d?(_\d\d)+_\d{3})$`)
	scientificPattern = regexp.MustCompile(`^\d(?:[.,](\d+))?[eE]([-+]?\d{1,3})$`)
)

// numberParser parses the locale-formatted numbers of one file, which must all have the same decimal separator.
type numberParser struct {
	separator byte // 0 until it is known
	// separatorOrigin is the setting or the quoted number that determined separator.
	separatorOrigin string
	// isCommaLikely is set for a semicolon-delimited file, which is typical of locales with a decimal comma.
	isCommaLikely bool
}

func hasOnlyDigits(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < '0' || r > '9' })
}

// stripSign removes currency symbols and a sign in any accounting notation. It converts full-width characters to ASCII.
func stripSign(text string) (magnitude string, isNegative bool) {
	isPadding := func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Sc, r) }
	text = strings.TrimFunc(width.Fold.String(text), isPadding)
	for _, sign := range []struct{ prefix, suffix string }{{"-", ""}, {"−", ""}, {"(", ")"}, {"", "-"}, {"+", ""}} {
		inner, hasPrefix := strings.CutPrefix(text, sign.prefix)
		inner, hasSuffix := strings.CutSuffix(inner, sign.suffix)
		if hasPrefix && hasSuffix {
			return strings.TrimFunc(inner, isPadding), sign.prefix != "+"
		}
	}
	return text, false
}

// parseWithSeparator returns magnitude as a JSON number, or "" if it is invalid with that decimal separator.
func parseWithSeparator(magnitude string, separator byte) string {
	integer, fraction, _ := strings.Cut(magnitude, string(separator))
	if strings.Contains(integer, "_") || !hasOnlyDigits(fraction) || integer+fraction == "" {
		return ""
	}
	if !hasOnlyDigits(integer) {
		integer = groupingReplacer.Replace(integer)
		if !groupedPattern.MatchString(integer) {
			return ""
		}
	}
	integer = cmp.Or(strings.TrimLeft(strings.ReplaceAll(integer, "_", ""), "0"), "0")
	if fraction != "" {
		return integer + "." + fraction
	}
	return integer
}

// detectSeparator sets an unknown separator if text is valid with exactly one.
func (p *numberParser) detectSeparator(text string) {
	if p.separator != 0 {
		return
	}
	magnitude, _ := stripSign(text)
	switch withPoint, withComma := parseWithSeparator(magnitude, '.'), parseWithSeparator(magnitude, ','); {
	case withPoint != "" && withComma == "":
		p.separator, p.separatorOrigin = '.', strconv.Quote(text)
	case withPoint == "" && withComma != "":
		p.separator, p.separatorOrigin = ',', strconv.Quote(text)
	}
}

// parseNumber returns text as a JSON number. isInteger is used only to resolve an ambiguous separator.
func (p *numberParser) parseNumber(text string, isInteger bool) (string, error) {
	if len(text) > decimal.MaxDigits {
		return "", errNotNumber
	}
	magnitude, isNegative := stripSign(text)
	number, err := p.parseMagnitude(magnitude, isInteger)
	if isNegative && strings.Trim(number, "0.") != "" {
		number = "-" + number
	}
	return number, err
}

func (p *numberParser) parseMagnitude(magnitude string, isInteger bool) (string, error) {
	withPoint, withComma := parseWithSeparator(magnitude, '.'), parseWithSeparator(magnitude, ',')
	switch {
	case withPoint == "" && withComma == "":
		return parseScientific(magnitude)
	case withPoint == withComma:
		return withPoint, nil
	}
	p.detectSeparator(magnitude)
	if p.separator == 0 {
		switch {
		case isInteger && !strings.Contains(withPoint, ".") && !strings.HasSuffix(withComma, ".000"):
			return withPoint, nil // Only one interpretation of 1,234 is an integer.
		case p.isCommaLikely || strings.Contains(magnitude, ",") && !isInteger:
			return "", errAmbiguous
		}
		p.separator, p.separatorOrigin = '.', strconv.Quote(magnitude)
	}
	number := withPoint
	if p.separator == ',' {
		number = withComma
	}
	if number == "" {
		return "", fmt.Errorf("does not have the decimal separator %q, which %s has", p.separator, p.separatorOrigin)
	}
	return number, nil
}

// parseScientific rejects a number with implied trailing zeros, such as 1.23457E+11, which a spreadsheet has rounded.
func parseScientific(magnitude string) (string, error) {
	groups := scientificPattern.FindStringSubmatch(magnitude)
	number, err := decimal.Parse(strings.Replace(magnitude, ",", ".", 1))
	if groups == nil || err != nil {
		return "", errNotNumber
	}
	if exponent, _ := strconv.Atoi(groups[2]); exponent > len(groups[1]) {
		return "", errRounded
	}
	return number.String(), nil
}
