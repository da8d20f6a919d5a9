package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Each secret in commentedTopology contains the marker priv.
const commentedTopology = `# Our topology; see https://wiki.example/tallygate.
x-old: mysql://root:priv@db
x-login: &login priv-kafka
x-side: &side {key: row.no}

# Production.
kafka:
  brokers: [kafka:9092]
  sasl: {username: app, password: *login}
  # password: priv

receivers:
  chat:   {slack: "https://chat.example/privT0KEN"}   # rotated from priv
  # old: {webhook: "https://oncall.example/priv"}
  pager:
    pagerduty: >-
      priv-in-a
      block
  # mail: {email: {password: "${MAIL}"}}
  oncall: {webhook: "${HOOK}"}

databases:
  # The chat's is privT0KEN.
  # The password is priv.
  # 密码：priv
  # priv0123456789abcdef
  shop:
    url:
      - mysql://app:priv@one
      - 'mysql://app:priv@two'
console: {users: {ann: {password: priv-priv}}}

sources:
  pay:    {topic: pay}      # in fen
  ledger: {topic: ledger}

rules:
  # Payments equal the ledger.
  booked:
    sides: {pay: *side, ledger: *side}
    # key: row.id
    check: "count(pay) > 0 || ' # password: shown' == ''"
# The end.
`

func parseAndRedact(t *testing.T, text string) (*Topology, string) {
	topology, err := Parse("t.yaml", []byte(text))
	require.NoError(t, err)
	published, err := topology.GetRedactedSource()
	require.NoError(t, err)
	require.NotContains(t, published, "priv")
	return topology, published
}

func TestRedactedSourceKeepsCommentsAndOmitsSecrets(t *testing.T) {
	for _, text := range []string{commentedTopology, strings.ReplaceAll(commentedTopology, "\n", "\r\n")} {
		topology, published := parseAndRedact(t, text)
		for _, kept := range []string{
			"# Our topology; see https://wiki", "# mail: ", "pay:    {topic: pay}      # in fen", "# key: row.id",
			"# The end.", "&side {key: row.no}",
		} {
			require.Contains(t, published, kept)
		}
		require.NotRegexp(t, `kafka:|console:|ann`, published)

		parsed, err := topology.ParseWithSecrets(published)
		require.NoError(t, err)
		require.Equal(t, topology.Databases[0].URL, parsed.Databases[0].URL)
		require.Empty(t, parsed.CheckPublishable(parsed))
		again, err := parsed.GetRedactedSource()
		require.NoError(t, err)
		require.Equal(t, published, again)

		edit := strings.NewReplacer("# in fen", "# in yuan", "count(pay) > 0", "count(pay) > 1")
		exported, err := topology.RestoreLocalSections(edit.Replace(published), true)
		require.NoError(t, err)
		require.Equal(t, edit.Replace(text), exported)
		exported, err = topology.RestoreLocalSections(published, false)
		require.NoError(t, err)
		require.Contains(t, exported, "# Production.")
		require.NotContains(t, exported, "priv")
	}
}

func TestRedactedSourceKeepsTheHeaderComment(t *testing.T) {
	const text = "# The header.\n\n# The cluster.\nkafka: {brokers: [priv:1]}\n# The sources.\nsources: {pay: {topic: pay}}\n"
	topology, published := parseAndRedact(t, text)
	require.Equal(t, "# The header.\n# The sources.\nsources: {pay: {topic: pay}}\n", published)
	exported, err := topology.RestoreLocalSections(published, true)
	require.NoError(t, err)
	require.Equal(t, text, exported)
}

func TestRedactedSourceFallsBackToNormalizedText(t *testing.T) {
	for _, text := range []string{
		"kafka: {brokers: [k:1], prefix: &name pay, sasl: {username: u, password: priv}}\nsources: {pay: {topic: *name}}",
		"{console: {users: {ann: {password: priv}}}, sources: {pay: {topic: pay}}}",
		"x-a: &a {console: {users: {ann: {password: priv}}}}\n<<: *a\nsources: {pay: {topic: pay}}",
		"sources: {pay: {topic: pay}}\rreceivers: {a: {slack: 'https://chat.example/priv'}} # priv",
	} {
		topology, published := parseAndRedact(t, text)
		normalized, err := topology.MarshalRedacted()
		require.NoError(t, err)
		require.Equal(t, normalized, published)
	}
}

func TestCheckPublishableReportsRedactions(t *testing.T) {
	topology, published := parseAndRedact(t, commentedTopology)
	base, err := topology.ParseWithSecrets(published)
	require.NoError(t, err)
	for _, c := range [][3]string{
		{`"${HOOK}"`, "https://oncall.example/priv", "t.yaml:12:21: a secret cannot be published"},
		{"# in fen", "# token=priv", "this comment may hold a secret"},
		{"# The end.", "console: {}", "the console section is never published"},
		{"  chat: ", "  talk: ", "no process's file is known to have a secret at receivers.talk.slack"},
	} {
		draft, err := topology.ParseWithSecrets(strings.Replace(published, c[0], c[1], 1))
		require.NoError(t, err)
		require.Len(t, draft.CheckPublishable(base), 1)
		require.ErrorContains(t, draft.CheckPublishable(base), c[2])
	}
}

func FuzzRedactedSource(f *testing.F) {
	f.Add(commentedTopology)
	f.Fuzz(func(t *testing.T, text string) {
		if topology, err := Parse("t.yaml", []byte(text)); err == nil {
			published, _ := topology.GetRedactedSource()
			if again, err := Parse("t.yaml", []byte(published)); err == nil {
				require.Empty(t, again.ListRedactedFields())
				_, _ = topology.RestoreLocalSections(published, true)
			}
		}
	})
}
