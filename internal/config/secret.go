package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"
)

// Secret is a credential or connection string. It may contain ${NAME} references, and prints as [secret].
type Secret string

var referencePattern = regexp.MustCompile(`\$\{([A-Za-z_][A-Za-z0-9_]*)\}`)

// Resolve expands each ${NAME} from the environment.
func (s Secret) Resolve() (string, error) {
	if s == secretPlaceholder {
		return "", errors.New("the published topology leaves this value out, and this process's own file does not have it")
	}
	var err error
	value := referencePattern.ReplaceAllStringFunc(string(s), func(match string) string {
		name := match[2 : len(match)-1]
		value, set := os.LookupEnv(name)
		if !set {
			err = fmt.Errorf("the environment variable %s is not set", name)
		}
		return value
	})
	return value, err
}

// IsLiteral reports whether the value has no ${NAME} reference, so that it can be validated at load time.
func (s Secret) IsLiteral() bool { return !referencePattern.MatchString(string(s)) }

func (Secret) String() string { return "[secret]" }

// MarshalText keeps the value out of JSON and structured logs.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// secretPlaceholder replaces the literal value of a Secret field in a published text.
const secretPlaceholder = "${FROM_EACH_PROCESS_FILE}"

// secretIndex has a document's Secret fields. A field's name is its path, with an index if it is in a list.
type secretIndex struct {
	// values is by name. isLiteral has each field's node, and is false if that is exactly one ${NAME}.
	values      map[string]Secret
	isLiteral   map[*yaml.Node]bool
	countByPath map[string]int
	// placeholders has, by name, the fields whose text is secretPlaceholder.
	placeholders map[string]Cursor
	// localValues has, by name, the values that replace secretPlaceholder.
	localValues map[string]Secret
}

func newSecretIndex(localSecrets map[string]Secret) *secretIndex {
	return &secretIndex{
		values: map[string]Secret{}, isLiteral: map[*yaml.Node]bool{}, countByPath: map[string]int{},
		placeholders: map[string]Cursor{}, localValues: localSecrets,
	}
}

func (s *secretIndex) addField(cursor Cursor, value Secret) Secret {
	name := cursor.path
	if index := s.countByPath[cursor.path]; index > 0 {
		name += fmt.Sprintf("[%d]", index)
	}
	s.countByPath[cursor.path]++
	s.isLiteral[cursor.node] = !value.isReference()
	if value == secretPlaceholder {
		s.placeholders[name] = cursor
		if localValue, ok := s.localValues[name]; ok {
			return localValue
		}
	}
	s.values[name] = value
	return value
}

func (s Secret) isReference() bool { return referencePattern.FindString(string(s)) == string(s) }

// commentPlaceholder, followed by a number, replaces a comment that may contain a secret.
const commentPlaceholder = "# withheld comment"

var (
	// secretPattern matches a URL with credentials, a query or a webhook path, and a secret's name with a value.
	secretPattern = regexp.MustCompile(`(?i)://\S*(?:[@?]|hook|robot|/bot|token|ping)|\S:\S+@\S|-----BEGIN|\bbearer\s+\S|` +
		`(?:pass(?:word|wd|phrase)?|\bpwd?|secret|token|credentials?|username|(?:api|access|routing|session)[ _-]?key)` +
		`["']?(?:\s*[:=]|\s+(?:is|was)\s)\s*\S|` +
		`\b(?:url|replica|webhook|slack|dingtalk|feishu|wecom|pagerduty|alertmanager|heartbeat)["']?:\s*\S|` +
		`(?:密码|口令|密钥|令牌)\s*[:：=是为]`)
	referenceEntryPattern = regexp.MustCompile(`\w+:\s*["']?` + referencePattern.String() + `["']?`)
	tokenPattern          = regexp.MustCompile(`[A-Za-z0-9+=]{16,}|[0-9a-fA-F-]{32,}`)
	urlPasswordPattern    = regexp.MustCompile(`://[^:/]*:(.+)@`)
)

// mayContainSecret prefers false positives, which are harmless: a redacted comment remains in the local file.
func mayContainSecret(comment string, secretFragments []string) bool {
	if slices.ContainsFunc(secretFragments, func(fragment string) bool { return strings.Contains(comment, fragment) }) {
		return true
	}
	comment = referenceEntryPattern.ReplaceAllString(comment, "")
	words := tokenPattern.FindAllString(comment, -1)
	return secretPattern.MatchString(comment) || slices.ContainsFunc(words, func(word string) bool {
		return strings.ContainsFunc(word, unicode.IsDigit) && strings.ContainsFunc(word, unicode.IsLetter)
	})
}

// listFragments returns the literal secrets, and their parts that are neither lowercase words nor host names.
func (s *secretIndex) listFragments() (fragments []string) {
	for name, secret := range s.values {
		text := referencePattern.ReplaceAllString(string(secret), "/")
		if len(text) > 1 && !strings.HasSuffix(name, ".username") {
			fragments = append(fragments, text)
		}
		if match := urlPasswordPattern.FindStringSubmatch(text); match != nil && len(match[1]) > 1 {
			fragments = append(fragments, match[1])
		}
		for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(":/@?&=", r) }) {
			hasNonLowercase := strings.ContainsFunc(part, func(r rune) bool { return !unicode.IsLower(r) })
			if len(part) >= 6 && !strings.Contains(part, ".") && hasNonLowercase {
				fragments = append(fragments, part)
			}
		}
	}
	return fragments
}
