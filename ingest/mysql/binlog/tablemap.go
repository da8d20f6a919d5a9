package binlog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"

	"tallygate/ingest"
	"tallygate/internal/database"
)

const (
	// Byte offsets in table map events and row events, whose post-header is a 6-byte table ID and 2 bytes of flags.
	rowFlagsOffset = headerSize + 6
	schemaOffset   = rowFlagsOffset + 2

	// dummyTableID marks a row event that has no rows and only ends a statement.
	dummyTableID = 0xffffff

	// MariaDB's type codes for COMPRESSED columns, which go-mysql does not support.
	typeBlobCompressed    = 140
	typeVarcharCompressed = 141

	// maxCacheEntries bounds tableCache.byTableID and tableCache.isCaptured, whose keys are never invalidated.
	maxCacheEntries = 100_000
)

// tableMap is the definition of a captured table in one table map event. The column names come from the event, not
// from the catalog, so rows before and after an ALTER TABLE are both decoded correctly.
type tableMap struct {
	name       database.TableName
	stableID   uint64 // the index in tableCache.byStableID
	encoder    *database.RowEncoder
	formatters []valueFormatter
	decodeErr  error // set if the table's rows cannot be decoded
}

// tableCache decodes each distinct table map event once. The server repeats the event for every statement.
type tableCache struct {
	byStableID   []*tableMap
	byDefinition map[string]*tableMap
	byTableID    map[uint64]*tableMap // by the server's table ID; nil for a table that is not captured
	isCaptured   map[string]bool      // by the encoded schema and table name
}

// evictIfFull must not be called between a table map event and its row events.
func (c *tableCache) evictIfFull() {
	if len(c.byTableID)+len(c.isCaptured) > maxCacheEntries {
		clear(c.byTableID)
		clear(c.isCaptured)
	}
}

func readTableID(raw []byte) uint64 { return gomysql.FixedLengthInt(raw[headerSize:rowFlagsOffset]) }

// writeStableID replaces the server's table ID, which may be reused before a prepared XA transaction commits.
// It also clears the flags, because STMT_END_F makes go-mysql's parser discard its table maps.
func (t *tableMap) writeStableID(raw []byte) {
	binary.LittleEndian.PutUint64(raw[headerSize:], t.stableID)
}

func (r *Reader) applyTableMap(raw []byte) error {
	cache := &r.tables
	nameOffset := schemaOffset + int(raw[schemaOffset]) + 2
	columnsOffset := nameOffset + int(raw[nameOffset]) + 2
	parseName := func() database.TableName {
		schema, name := raw[schemaOffset+1:nameOffset-1], raw[nameOffset+1:columnsOffset-1]
		return database.TableName{Schema: string(schema), Name: string(name)}
	}
	isCaptured, isCached := cache.isCaptured[string(raw[schemaOffset:columnsOffset])]
	if !isCached {
		isCaptured = r.options.MatchesTable(parseName())
		cache.isCaptured[string(raw[schemaOffset:columnsOffset])] = isCaptured
	}
	var table *tableMap
	if isCaptured {
		if table = cache.byDefinition[string(raw[schemaOffset:])]; table == nil {
			table = &tableMap{name: parseName(), stableID: uint64(len(cache.byStableID))}
			if err := r.decodeColumns(table, slices.Clone(raw), columnsOffset); err != nil {
				return fmt.Errorf("table %s: %w", table.name, err)
			}
			cache.byStableID, cache.byDefinition[string(raw[schemaOffset:])] = append(cache.byStableID, table), table
		}
	}
	cache.byTableID[readTableID(raw)] = table
	return nil
}

func (r *Reader) decodeColumns(table *tableMap, raw []byte, columnsOffset int) error {
	columnCount, _, countBytes := gomysql.LengthEncodedInt(raw[columnsOffset:])
	types := raw[columnsOffset+countBytes:][:columnCount]
	loggedTypes := slices.Clone(types)
	// Substitute types with the same storage format. go-mysql also misaligns the collations that follow a VECTOR.
	for i, columnType := range types {
		switch columnType {
		case gomysql.MYSQL_TYPE_VECTOR, typeBlobCompressed:
			types[i] = gomysql.MYSQL_TYPE_BLOB
		case typeVarcharCompressed:
			types[i] = gomysql.MYSQL_TYPE_VARCHAR
		}
	}
	table.writeStableID(raw)
	parsed, err := r.parser.Parse(raw)
	if err != nil {
		return err
	}
	event, _ := parsed.Event.(*replication.TableMapEvent)
	if len(event.ColumnName) == 0 {
		table.decodeErr = errors.New("rows were logged without column names: set binlog_row_metadata = FULL")
		return nil
	}
	metadata := &columnMetadata{
		event: event, loggedTypes: loggedTypes, isUnsigned: event.UnsignedMap(), collations: event.CollationMap(),
		labelCollations: event.EnumSetCollationMap(), enumLabels: event.EnumStrValueMap(), setLabels: event.SetStrValueMap(),
	}
	if r.isMariaDB && r.options.ListColumns != nil && slices.Contains(types, gomysql.MYSQL_TYPE_STRING) {
		metadata.catalog.Columns, err = r.options.ListColumns(table.name)
		if err != nil {
			return err
		}
	}
	definition := database.Table{TableName: table.name, Columns: make([]database.Column, columnCount)}
	table.formatters = make([]valueFormatter, columnCount)
	for i := range definition.Columns {
		column := &definition.Columns[i]
		column.Name = string(event.ColumnName[i])
		table.formatters[i], column.IsNumeric, err = metadata.newFormatter(i)
		if err != nil {
			table.decodeErr = fmt.Errorf("column %s: %w", column.Name, err)
		}
	}
	for _, columnIndex := range event.PrimaryKey {
		definition.Key = append(definition.Key, int(columnIndex))
	}
	table.encoder = database.NewRowEncoder(r.options.Shard, definition)
	// The formatters apply signedness. With the bitmap set, go-mysql would allocate a map for every row.
	event.SignednessBitmap = nil
	return nil
}

func (r *Reader) spoolRowEvent(raw []byte) error {
	table, isMapped := r.tables.byTableID[readTableID(raw)]
	switch {
	case !isMapped && readTableID(raw) != dummyTableID:
		return fmt.Errorf("a row event has table ID %d, which no table map event defines", readTableID(raw))
	case table == nil:
		return nil
	case table.decodeErr != nil:
		r.tx.addGap(ingest.Gap{Table: table.name, Cause: table.decodeErr.Error()})
		return nil
	}
	table.writeStableID(raw)
	return r.tx.rowEvents.add(raw)
}
