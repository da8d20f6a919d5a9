package binlog

import (
	"bytes"
	"slices"
	"strings"

	"tallygate/internal/database"
)

// lexer tokenizes a SQL statement to find its table names. Unlike a parser, it accepts every server's syntax.
type lexer struct {
	defaultSchema string
	input         []byte
}

type token struct {
	text string
	kind tokenKind
}

type tokenKind int

const (
	tokenEOF tokenKind = iota
	tokenWord
	tokenQuotedIdentifier
	tokenOther // punctuation, or a string literal, whose text is discarded
)

func isWordByte(b byte) bool {
	return b == '_' || b == '$' || b >= 0x80 || (b >= '0' && b <= '9') || (b|0x20 >= 'a' && b|0x20 <= 'z')
}

// hasToken skips white space and comments, and reports whether input remains.
func (l *lexer) hasToken() bool {
	for {
		l.input = bytes.TrimLeft(l.input, " \t\r\n\f")
		hasPrefix := func(prefix string) bool { return bytes.HasPrefix(l.input, []byte(prefix)) }
		switch {
		case hasPrefix("/*!"), hasPrefix("/*M!"): // The server executes the contents of a versioned comment.
			l.input = bytes.TrimLeft(l.input[bytes.IndexByte(l.input, '!')+1:], "0123456789")
		case hasPrefix("*/"):
			l.input = l.input[2:]
		case hasPrefix("/*"):
			_, l.input, _ = bytes.Cut(l.input[2:], []byte("*/"))
		case hasPrefix("#"), hasPrefix("--") && (len(l.input) == 2 || l.input[2] <= ' '):
			_, l.input, _ = bytes.Cut(l.input, []byte("\n"))
		default:
			return len(l.input) > 0
		}
	}
}

func (l *lexer) readToken() token {
	if !l.hasToken() {
		return token{kind: tokenEOF}
	}
	kind, size := tokenOther, 1
	switch first := l.input[0]; {
	case first == '\'':
		l.readQuoted()
		return token{kind: tokenOther}
	case first == '`' || first == '"':
		return token{l.readQuoted(), tokenQuotedIdentifier}
	case isWordByte(first):
		kind = tokenWord
		for size < len(l.input) && isWordByte(l.input[size]) {
			size++
		}
	}
	text := string(l.input[:size])
	l.input = l.input[size:]
	return token{text, kind}
}

func (l *lexer) readQuoted() string {
	quote := l.input[0]
	var text []byte
	for i := 1; i < len(l.input); i++ {
		char := l.input[i]
		if i+1 < len(l.input) && (char == quote && l.input[i+1] == quote || char == '\\' && quote != '`') {
			i++
		} else if char == quote {
			l.input = l.input[i+1:]
			return string(text)
		}
		text = append(text, l.input[i])
	}
	l.input = nil
	return string(text)
}

// readKeyword consumes a token and returns it in upper case, or "" if it is quoted.
func (l *lexer) readKeyword() string {
	if next := l.readToken(); next.kind != tokenQuotedIdentifier {
		return strings.ToUpper(next.text)
	}
	return ""
}

// peekAny reports whether the next token is one of keywords.
func (l *lexer) peekAny(keywords ...string) bool {
	lookahead := *l
	return lookahead.hasToken() && slices.Contains(keywords, lookahead.readKeyword())
}

// acceptAny is peekAny, but consumes a matching token.
func (l *lexer) acceptAny(keywords ...string) bool {
	isMatch := l.peekAny(keywords...)
	if isMatch {
		l.readToken()
	}
	return isMatch
}

func (l *lexer) skipAll(keywords ...string) {
	for l.peekAny(keywords...) {
		l.readToken()
	}
}

// skipThrough consumes tokens up to and including keyword, or to the end of the input.
func (l *lexer) skipThrough(keyword string) (isFound bool) {
	for !isFound && l.hasToken() {
		isFound = l.readKeyword() == keyword
	}
	return isFound
}

func (l *lexer) readTableName() database.TableName {
	first := l.readToken().text
	if l.acceptAny(".") {
		return database.TableName{Schema: first, Name: l.readToken().text}
	}
	return database.TableName{Schema: l.defaultSchema, Name: first}
}

// readTableNames returns every identifier before endKeyword as a table name. It ignores an endKeyword in
// parentheses. If endKeyword is "", it reads to the end of the input.
func (l *lexer) readTableNames(endKeyword string) (tables []database.TableName) {
	for depth := 0; l.hasToken() && (depth > 0 || endKeyword == "" || !l.peekAny(endKeyword)); {
		lookahead := *l
		switch next := lookahead.readToken(); {
		case next.kind != tokenOther && !l.peekAny("FROM", "USING", "JOIN", "IGNORE", "AS", "ON"):
			tables = append(tables, l.readTableName())
			continue
		case next.text == "(":
			depth++
		case next.text == ")":
			depth--
		}
		*l = lookahead
	}
	return tables
}
