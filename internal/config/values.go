package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"

	"tallygate/internal/decimal"
	"tallygate/internal/expr"
)

// Duration is a duration written as 90s, 90 s, 1h30m, 1.5h or 30d.
type Duration struct{ time.Duration }

const maxDuration = 50 * 365 * 24 * time.Hour

var (
	durationPart  = regexp.MustCompile(`^\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*`)
	capitalM      = regexp.MustCompile(`\d\s*M\b`)
	zeroUnits     = regexp.MustCompile(`([hm])(?:0m)?0s$`)
	durationUnits = map[string]time.Duration{
		"ms": time.Millisecond, "s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute, "h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": 24 * time.Hour, "day": 24 * time.Hour, "w": 7 * 24 * time.Hour, "week": 7 * 24 * time.Hour,
	}
)

func (d *Duration) UnmarshalText(text []byte) error {
	if capitalM.Match(text) {
		return fmt.Errorf("%q may mean months or minutes: write days, such as 30d, or m for minutes", text)
	}
	var total decimal.Number
	for rest := strings.ToLower(string(text)); rest != "" && string(text) != "0" || len(text) == 0; {
		part := durationPart.FindStringSubmatch(rest)
		if part == nil {
			return fmt.Errorf("%q is not a duration such as 90s, 5m, 12h or 30d", text)
		}
		unit := cmp.Or(durationUnits[part[2]], durationUnits[strings.TrimSuffix(part[2], "s")])
		count, err := decimal.Parse(part[1])
		if err == nil {
			count, err = count.Mul(decimal.FromInt(int64(unit)))
		}
		if err != nil || unit == 0 {
			return fmt.Errorf("%q is not a duration; the units are ms, s, m, h, d and w", text)
		}
		total, rest = total.Add(count), rest[len(part[0]):]
	}
	nanos, ok := total.ToInt64()
	d.Duration = time.Duration(nanos)
	if !ok || d.Duration > maxDuration {
		return fmt.Errorf("%q is out of range: durations go up to 50 years", text)
	}
	return nil
}

// String uses the unit d for days, and omits units that are zero.
func (d Duration) String() string {
	const day = 24 * time.Hour
	text := zeroUnits.ReplaceAllString((d.Duration % day).String(), "$1")
	if d.Duration >= day {
		return fmt.Sprintf("%dd%s", d.Duration/day, strings.TrimPrefix(text, "0s"))
	}
	return text
}

// ResolvePath resolves path relative to the directory of the topology file.
func (t *Topology) ResolvePath(path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(t.File), path)
}

// Expression is CEL source text. Its Program is nil if the expression is not set.
type Expression struct {
	*expr.Program

	text   string
	cursor Cursor
}

func (e *Expression) IsSet() bool { return e.text != "" }

// decodeYAML converts a YAML list, as in key: [row.a, row.b], to a CEL list.
func (e *Expression) decodeYAML(cursor Cursor) {
	e.cursor = cursor
	if cursor.node.Kind == yaml.SequenceNode {
		var parts []string
		cursor.decodeInto(&parts)
		e.text = "[" + strings.Join(parts, ", ") + "]"
	} else if text, ok := cursor.readScalar(); ok {
		e.text = strings.TrimSpace(text)
		if e.text == "" {
			cursor.Errorf("the expression is empty")
		}
	}
}

// Compile compiles the expression if it is set, and records any error as a diagnostic.
func (e *Expression) Compile(options expr.Options) {
	if e.IsSet() {
		var err error
		e.Program, err = expr.Compile(e.text, options)
		e.reportError(err)
	}
}

// GetUses returns the inputs that the expression reads, which are none if it is not set.
func (e *Expression) GetUses() expr.Usage {
	if e.Program == nil {
		return expr.Usage{}
	}
	return e.Usage
}

// reportError records err at its position within the expression if the file has that text verbatim, and otherwise
// at the expression's start.
func (e *Expression) reportError(err error) {
	if err == nil || e.cursor.doc.isAtLimit() {
		return
	}
	line, column := e.cursor.node.Line, e.cursor.node.Column
	if compileErr, ok := errors.AsType[*expr.CompileError](err); ok {
		if e.cursor.node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 {
			line, column = line+compileErr.Line, 1
		}
		texts := strings.Split(e.text, "\n")
		if compileErr.Line <= len(texts) {
			rest := e.cursor.doc.getLine(line)
			rest = rest[min(column-1, len(rest)):]
			if before, _, found := strings.Cut(string(rest), texts[compileErr.Line-1]); found {
				column += len([]rune(before)) + compileErr.Column - 1
			}
		}
	}
	e.cursor.addDiagnostic(line, column, err.Error())
}

type NamedExpression struct {
	Named
	Expression `yaml:",value"`
}

// TimeZone is an IANA zone name or an offset from UTC. The zero value is UTC.
type TimeZone struct{ location *time.Location }

func (z *TimeZone) UnmarshalText(text []byte) error {
	name := string(text)
	if parsed, err := time.Parse("-07:00", name); err == nil {
		_, offset := parsed.Zone()
		z.location = time.FixedZone(name, offset)
		return nil
	}
	location, err := time.LoadLocation(name)
	if err != nil || name == "Local" { // Local would differ from one process to another.
		return fmt.Errorf("%q is not a time zone such as Asia/Shanghai, UTC or +08:00", name)
	}
	z.location = location
	return nil
}

func (z TimeZone) Location() *time.Location { return cmp.Or(z.location, time.UTC) }

// OptionalDuration is a Duration for which 0 differs from no value.
type OptionalDuration struct {
	time.Duration
	IsSet bool
}

func (d *OptionalDuration) UnmarshalText(text []byte) error {
	var parsed Duration
	err := parsed.UnmarshalText(text)
	*d = OptionalDuration{parsed.Duration, true}
	return err
}
