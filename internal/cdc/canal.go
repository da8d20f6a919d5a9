package cdc

import (
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/encoding/charmap"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/expr"
)

var (
	canalOps = map[string]change.Op{
		"INSERT": change.Create, "UPDATE": change.Update, "DELETE": change.Delete, "INIT": change.Read,
	}
	quotedLabelPattern = regexp.MustCompile(`'((?:[^']|'')*)'`)
	// Canal gives DROP DATABASE the type QUERY, and DROP TEMPORARY TABLE the same type as DROP TABLE.
	dropDatabasePattern = regexp.MustCompile(
		"(?is)^\\s*(?:/\\*.*?\\*/\\s*)*drop\\s+(?:database|schema)\\s+(?:if\\s+exists\\s+)?`?([^`\\s;]+)")
	dropTemporaryPattern = regexp.MustCompile(`(?i)\bdrop\s+(?:/\*!\d*\s*)?temporary\b`)
)

// canalParser parses Canal's flat messages. Each holds the rows of one statement, with every value as a string.
type canalParser struct{ emitter }

func (*canalParser) ParseProgress(value codec.Value) (ProgressKind, int64) {
	switch string(value.Get("type").Bytes()) {
	case "":
		return NoProgress, 0
	case "INIT":
		return Snapshot, 0
	default:
		return Commit, value.Get("es").Int64() * 1000
	}
}

func (p *canalParser) ParseChanges(message *Message) error {
	p.beginMessage(message)
	value := message.Value
	eventType := value.Get("type").String()
	op, hasRows := canalOps[eventType]
	switch {
	case eventType == "" || eventType != strings.ToUpper(eventType) || !value.Get("database").Exists():
		return errors.New("the record is not a flat message of Canal: set canal.mq.flatMessage = true")
	case eventType == "QUERY":
		if match := dropDatabasePattern.FindSubmatch(value.Get("sql").Bytes()); match != nil {
			p.emitDropSchema(match[1])
		}
	case !p.selectTable(value.Get("database").Bytes(), value.Get("table").Bytes()):
	case eventType == "TRUNCATE" || eventType == "ERASE" && !dropTemporaryPattern.Match(value.Get("sql").Bytes()):
		p.emitTruncate()
	case hasRows:
		return p.emitRows(op, value)
	}
	return nil
}

func (p *canalParser) emitRows(op change.Op, value codec.Value) error {
	columnTypes := value.Get("mysqlType")
	images, dataErr := p.convertImages(value.Get("data"), columnTypes)
	previousValues, oldErr := p.convertImages(value.Get("old"), columnTypes)
	if err := errors.Join(dataErr, oldErr); err != nil {
		return err
	}
	if len(images) == 0 || len(images) >= 1<<rowIndexBits || op == change.Update && len(previousValues) != len(images) {
		return fmt.Errorf("the message's data and old do not list the same rows: %d and %d rows",
			len(images), len(previousValues))
	}
	for name := range value.Get("pkNames").Items() {
		p.keyColumns = append(p.keyColumns, name.String())
	}
	for i, image := range images {
		before, after := expr.Row(nil), p.afterRow.Reset(image)
		switch {
		case op == change.Update && previousValues[i].Kind() == codec.Object && previousValues[i].Len() == 0:
			before = p.maskNonKeyColumns(after, "Canal left the changed columns out of old")
		case op == change.Update:
			before = p.beforeRow.Reset(p.buildBeforeImage(image, previousValues[i]))
		case op == change.Delete:
			before, after = after, nil
		}
		if err := p.emitRow(op, before, after); err != nil {
			return err
		}
	}
	return nil
}

func (p *canalParser) convertImages(list, columnTypes codec.Value) (images []codec.Value, err error) {
	for item := range list.Items() {
		image, err := p.convertImage(item, func(column codec.Value) (codec.Value, error) {
			return p.convertByMySQLType(columnTypes.Get(string(column.Name())).String(), column)
		})
		if err != nil {
			return nil, err
		}
		images = append(images, image)
	}
	return images, nil
}

// convertByMySQLType is a converter for a column whose type definition is, for example, "bigint(20) unsigned".
func (p *canalParser) convertByMySQLType(definition string, value codec.Value) (codec.Value, error) {
	typeName := strings.ToLower(definition[:strings.IndexAny(definition+" ", "( ")])
	switch typeName {
	case "tinyint", "smallint", "mediumint", "int", "integer", "bigint", "decimal", "numeric", "float", "double",
		"real", "bit", "year":
		return p.parseNumber(value)
	case "timestamp":
		return p.convertToUTC(value.String()), nil
	case "enum", "set":
		return p.convertToLabels(definition, typeName == "set", value.String()), nil
	}
	if strings.HasSuffix(typeName, "blob") || strings.HasSuffix(typeName, "binary") {
		data, err := charmap.ISO8859_1.NewEncoder().Bytes(value.Bytes()) // Canal writes each byte as one character.
		return p.newString(base64.StdEncoding.EncodeToString(data)), err
	}
	return codec.Value{}, nil
}

// convertToUTC converts a TIMESTAMP from the source's time zone, and keeps the digits of its fraction. The result is
// absent for a zero date, which has no time zone.
func (p *canalParser) convertToUTC(text string) codec.Value {
	localTime, err := time.ParseInLocation(time.DateTime, text, p.source.TimeZone.Location())
	if err != nil {
		return codec.Value{}
	}
	converted := localTime.UTC().Format(time.DateTime)
	if _, fraction, found := strings.Cut(text, "."); found {
		converted += "." + fraction
	}
	return p.newString(converted)
}

// convertToLabels converts an ENUM's index, or a SET's bit mask, to the labels in definition.
func (p *canalParser) convertToLabels(definition string, isSet bool, text string) codec.Value {
	number, err := strconv.ParseUint(text, 10, 64)
	matches := quotedLabelPattern.FindAllStringSubmatch(definition, -1)
	if err != nil || matches == nil {
		return codec.Value{}
	}
	var labels []string
	for i, match := range matches {
		if isSet && number>>i&1 == 1 || !isSet && number == uint64(i+1) {
			labels = append(labels, strings.ReplaceAll(match[1], "''", "'"))
		}
	}
	return p.newString(strings.Join(labels, ","))
}
