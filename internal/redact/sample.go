package redact

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
)

// WithheldSample replaces a sample that is redacted entirely.
const WithheldSample = "(shown only to an admin)"

const ellipsis = "…"

var (
	// sampleTokenPattern also matches an unterminated string.
	sampleTokenPattern = regexp.MustCompile(`(?s)"(?:[^"\\]|\\.)*"?|[{}\[\],:]|[^\s{}\[\],:"]+`)
	closingBrackets    = map[string]string{"{": "}", "[": "]"}
)

// ProjectSample returns the allowed members of a violation's sample, with … for each run of the others. A sample
// may be abbreviated, truncated or malformed, so it is scanned up to its first syntax error and not parsed.
func (c Columns) ProjectSample(sample string) string {
	scanner := sampleScanner{text: sample, tokens: sampleTokenPattern.FindAllStringIndex(sample, -1)}
	if sample == "" || sample == "{}" {
		return sample
	}
	if scanner.readToken() != "{" {
		return WithheldSample
	}
	var members []string
	for separator := ","; separator == ","; {
		member, name, isValid := scanner.readMember()
		separator = scanner.readToken()
		if !isValid || !c.Contains(name) {
			member = ellipsis
		}
		members = append(members, member)
		if !isValid {
			break
		}
	}
	if scanner.lastToken != "}" || len(scanner.tokens) > 0 {
		members = append(members, ellipsis)
	} else if !slices.Contains(members, ellipsis) {
		return sample
	}
	return "{" + strings.Join(slices.Compact(members), ", ") + "}"
}

type sampleScanner struct {
	text string
	// tokens has the start and end offsets of each unread token.
	tokens [][]int
	// lastToken is the most recently read token, or empty at the end of text. lastEnd is its end offset.
	lastToken string
	lastEnd   int
}

func (s *sampleScanner) readToken() string {
	s.lastToken, s.lastEnd = "", len(s.text)
	if len(s.tokens) > 0 {
		s.lastToken, s.lastEnd, s.tokens = s.text[s.tokens[0][0]:s.tokens[0][1]], s.tokens[0][1], s.tokens[1:]
	}
	return s.lastToken
}

// readMember reads a name and its value, or the ellipsis that replaces omitted members.
func (s *sampleScanner) readMember() (text, name string, isValid bool) {
	quotedName := s.readToken()
	if quotedName == ellipsis {
		return ellipsis, "", true
	}
	start := s.lastEnd - len(quotedName)
	if json.Unmarshal([]byte(quotedName), &name) != nil || s.readToken() != ":" || !s.skipValue() {
		return "", "", false
	}
	return s.text[start:s.lastEnd], name, true
}

// skipValue reports whether the next value's brackets are balanced, or were until the gate truncated it.
func (s *sampleScanner) skipValue() bool {
	var expectedBrackets []string
	for {
		switch token := s.readToken(); token {
		case "":
			return strings.HasSuffix(s.text, ellipsis)
		case "{", "[":
			expectedBrackets = append(expectedBrackets, closingBrackets[token])
		case "}", "]":
			depth := len(expectedBrackets)
			if depth == 0 || expectedBrackets[depth-1] != token {
				return false
			}
			expectedBrackets = expectedBrackets[:depth-1]
		}
		if len(expectedBrackets) == 0 {
			return true
		}
	}
}
