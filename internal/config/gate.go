package config

import (
	"iter"
	"net"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"tallygate/internal/expr"
)

const minGateMemoryMiB, maxGateMemoryMiB = 16, 64 << 10

type Gate struct {
	// Listen is the bootstrap address. Each broker is served on a higher port.
	Listen string `yaml:"listen" default:"127.0.0.1:9092"`
	// Advertise is the host, or host and port, that clients connect to. Each defaults to that of `listen`. It is
	// required with `0.0.0.0`.
	Advertise string `yaml:"advertise"`
	// FirstBrokerID is the ID of the broker that is served on the bootstrap port plus 1. The default is 0.
	FirstBrokerID int `yaml:"first_broker"`
	// MaxConnections is the maximum number of client connections to one instance, over all ports.
	MaxConnections int `yaml:"max_connections" default:"10000"`
	// MemoryMiB is one instance's budget for buffered requests, responses and records, from 16 to 65536.
	MemoryMiB int `yaml:"memory_mib" default:"256"`
	// TLS has the gate's server certificate. With `ca`, clients must present a certificate too.
	TLS *TLS `yaml:"tls"`
	// Topics are the record rules, by topic name or glob (`*`, `?`, `[a-z]`). An exact name takes precedence, and
	// then the first matching glob.
	Topics []*GateTopic `yaml:"topics"`
}

// Mode is the gate's action on an invalid record, in addition to reporting it.
type Mode string

const (
	Observe    Mode = "observe"
	Mark       Mode = "mark"
	Quarantine Mode = "quarantine"
	Reject     Mode = "reject"
)

// GateTopic holds the rules of the topics that its name or glob matches.
type GateTopic struct {
	Named
	// Owner computes a string or number that is matched against each team's `owns`.
	Owner Expression `yaml:"owner"`
	// Team receives the violations that no team owns. The default is the only team; with several, such violations
	// are listed but not sent.
	Team string `yaml:"team"`
	// Mode selects what happens to an invalid record.
	Mode Mode `yaml:"mode" default:"observe" enum:"observe,mark,quarantine,reject"`
	// Tombstones selects whether a null value is a violation. Key and header rules apply in both cases.
	Tombstones string `yaml:"tombstones" default:"allow" enum:"allow,deny"`
	// Key declares the record key, which is read as text.
	Key *GateField `yaml:"key"`
	// Headers declares record headers, which are read as text. The last of a repeated header is used.
	Headers []*GateField `yaml:"headers"`
	// Fields declares members of the JSON value. Undeclared members are allowed.
	Fields []*GateField `yaml:"fields"`
	// Checks are conditions on the whole record.
	Checks []*NamedExpression `yaml:"checks"`
}

// FieldType is the type of a record's field. The empty type allows any value.
type FieldType string

const (
	StringField    FieldType = "string"
	IntField       FieldType = "int"
	DecimalField   FieldType = "decimal"
	BoolField      FieldType = "bool"
	TimestampField FieldType = "timestamp"
	ListField      FieldType = "list"
	ObjectField    FieldType = "object"
)

// GateField is the schema of one field, key or header of a record.
type GateField struct {
	Named
	// Type is the required type. The default is any. `int` is a whole number of any size, including `5.0`; `decimal`
	// is any JSON number; `timestamp` is a string in RFC 3339, `2026-01-31 08:00:00` or `2026-01-31`.
	Type FieldType `yaml:"type" short:"" enum:"string,int,decimal,bool,timestamp,list,object"`
	// Optional allows the field to be missing or null.
	Optional bool `yaml:"optional"`
	// Sensitive masks the value as `"***"` in samples and messages. An unparsable record then has no sample.
	Sensitive bool `yaml:"sensitive"`
	// Rule is a condition that is evaluated if the field is present and has its type.
	Rule Expression `yaml:"rule"`
	// Fields declares the members of an object.
	Fields []*GateField `yaml:"fields"`
	// Items declares every item of a list. Put conditions on items in the list's `rule`, using `all`.
	Items *GateField `yaml:"items"`
}

// IterateFields yields the topic's key, headers and fields, at any depth.
func (t *GateTopic) IterateFields() iter.Seq[*GateField] {
	return func(yield func(*GateField) bool) {
		for queue := slices.Concat(t.Fields, t.Headers, []*GateField{t.Key}); len(queue) > 0; queue = queue[1:] {
			if field := queue[0]; field != nil {
				if !yield(field) {
					return
				}
				queue = append(append(queue, field.Fields...), field.Items)
			}
		}
	}
}

// HasCheck reports whether any topic has a check called name.
func (g *Gate) HasCheck(name string) bool {
	return slices.ContainsFunc(g.Topics, func(t *GateTopic) bool { return Find(t.Checks, name) != nil })
}

// GetAdvertisedAddress returns the bootstrap address that clients use.
func (g *Gate) GetAdvertisedAddress() string {
	if g.Advertise == "" {
		return g.Listen
	}
	if _, _, err := net.SplitHostPort(g.Advertise); err == nil {
		return g.Advertise
	}
	_, port, _ := net.SplitHostPort(g.Listen)
	return net.JoinHostPort(strings.Trim(g.Advertise, "[]"), port)
}

func (t *Topology) validateGate(cursor Cursor) {
	g := t.Gate
	if g == nil {
		return
	}
	g.validateAddresses(cursor)
	if g.MaxConnections < 1 {
		cursor.Descend("max_connections").Errorf("must be 1 or more")
	}
	if g.MemoryMiB < minGateMemoryMiB || g.MemoryMiB > maxGateMemoryMiB {
		cursor.Descend("memory_mib").Errorf("must be from %d to %d", minGateMemoryMiB, maxGateMemoryMiB)
	}
	if g.TLS != nil && (g.TLS.Cert == "" || g.TLS.Key == "") {
		cursor.Descend("tls").Errorf("cert and key are both needed")
	}
	for _, topic := range g.Topics {
		topic.validate(cursor.Descend("topics", topic.Name))
		if topic.Team != "" || len(t.Teams) == 1 {
			topic.Team = t.resolveTeam(cursor.Descend("topics", topic.Name, "team"), topic.Team)
		}
	}
}

func (g *Gate) validateAddresses(cursor Cursor) {
	validateAddress(cursor.Descend("listen"), g.Listen)
	if _, port, err := net.SplitHostPort(g.Listen); err != nil {
		return
	} else if n, err := strconv.Atoi(port); err == nil && n == 0 {
		cursor.Descend("listen").Errorf("the port must be fixed, because the brokers' ports are derived from it")
	}
	address, cursor := g.GetAdvertisedAddress(), cursor.Descend("advertise")
	host, port, _ := net.SplitHostPort(address)
	if g.Advertise != "" {
		validateAddress(cursor, address)
		if strings.ContainsAny(host, "/${ ") || port == "0" {
			cursor.Errorf("expected a host name or address, with or without a port")
		}
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		cursor.Errorf("clients cannot connect to %q; give the host name by which they reach the gate", address)
	}
}

func (t *GateTopic) validate(cursor Cursor) {
	if _, err := path.Match(t.Name, ""); err != nil {
		cursor.Errorf("the glob is malformed")
	} else if !strings.ContainsAny(t.Name, "*?[") {
		validateTopicName(cursor, t.Name)
	}
	t.Owner.Compile(expr.Options{})
	for _, field := range t.Fields {
		field.validate(cursor.Descend("fields", field.Name), false)
	}
	if t.Key != nil {
		t.Key.validateKeyOrHeader(cursor.Descend("key"))
	}
	for _, header := range t.Headers {
		header.validateKeyOrHeader(cursor.Descend("headers", header.Name))
	}
	for _, check := range t.Checks {
		check.Compile(expr.Options{})
	}
	if t.Owner.Program != nil {
		t.validateOwner(cursor.Descend("owner"))
	}
}

var nonIdentifierPattern = regexp.MustCompile(`(\[\d+\]|[^\pL\pN_])+`)

// validateOwner rejects an owner expression whose text contains the path of a sensitive field.
func (t *GateTopic) validateOwner(cursor Cursor) {
	splitWords := func(text string) string { return nonIdentifierPattern.ReplaceAllString(" "+text+" ", " ") }
	var visit func(f *GateField, name string)
	visit = func(f *GateField, name string) {
		if f == nil {
			return
		}
		if f.Sensitive && strings.Contains(splitWords(t.Owner.Source), splitWords(name)) {
			cursor.Errorf("%s is sensitive, and every violation shows its owner", name)
		}
		visit(f.Items, name)
		for _, inner := range f.Fields {
			visit(inner, name+"."+inner.Name)
		}
	}
	visit(&GateField{Fields: t.Fields}, "row")
	visit(&GateField{Fields: t.Headers}, "meta.headers")
	visit(t.Key, "meta.key")
}

func (f *GateField) validate(cursor Cursor, inList bool) {
	if inList && f.Rule.IsSet() {
		cursor.Descend("rule").Errorf(
			"a rule sees the whole row, so put it on the list, as in row.lines.all(line, line.amount > 0)")
	}
	f.Rule.Compile(expr.Options{})
	if len(f.Fields) > 0 {
		f.inferType(cursor.Descend("fields"), ObjectField)
	}
	for _, inner := range f.Fields {
		inner.validate(cursor.Descend("fields", inner.Name), inList)
	}
	if f.Items != nil {
		f.inferType(cursor.Descend("items"), ListField)
		f.Items.validate(cursor.Descend("items"), true)
	}
}

func (f *GateField) inferType(cursor Cursor, implied FieldType) {
	if f.Type != "" && f.Type != implied {
		cursor.Errorf("requires type %s, not %s", implied, f.Type)
	}
	f.Type = implied
}

func (f *GateField) validateKeyOrHeader(cursor Cursor) {
	f.validate(cursor, false)
	if f.Type == ListField || f.Type == ObjectField {
		cursor.Errorf("keys and headers are text; to look inside JSON text, give a rule such as json(meta.key).id > 0")
	}
}
