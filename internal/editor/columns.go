package editor

import (
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"cel.dev/cel-go/common/types"

	"tallygate/ingest/connectors"
	"tallygate/internal/apierror"
	"tallygate/internal/backtest"
	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages/dryrun"
)

const (
	maxColumns     = 500
	catalogTimeout = 3 * time.Second
	// initialSampleSize is the number of a topic's latest records that are always sampled.
	initialSampleSize = 500
)

var errSampleComplete = errors.New("the sample is complete")

// Column is a column of a source, or a field of a topic's records. Type is the database's type, or else the gate's
// field type for the sampled values. It is empty if those were all null.
type Column struct {
	Name string `json:"name"`
	Type string `json:"type"`
}

// columnSample has the columns that are inferred from rows.
type columnSample []Column

func inferFieldType(value expr.Value) config.FieldType {
	if number, isNumber := expr.AsNumber(value); isNumber {
		if _, isInteger := number.ToInt64(); isInteger {
			return config.IntField
		}
		return config.DecimalField
	}
	switch value.Type().TypeName() {
	case types.NullType.TypeName():
		return ""
	case types.StringType.TypeName():
		return config.StringField
	case types.BoolType.TypeName():
		return config.BoolField
	case types.TimestampType.TypeName():
		return config.TimestampField
	case types.ListType.TypeName():
		return config.ListField
	}
	return config.ObjectField
}

func (s columnSample) findIndex(name string) int {
	return slices.IndexFunc(s, func(column Column) bool { return column.Name == name })
}

// withRow keeps each column's first type that is not null, except that it widens int to decimal.
func (s columnSample) withRow(row expr.Row) columnSample {
	for _, name := range row.ListFieldNames() {
		fieldType := inferFieldType(row.GetField(name))
		switch i := s.findIndex(name); {
		case i < 0 && len(s) < maxColumns:
			s = append(s, Column{strings.Clone(name), string(fieldType)})
		case i >= 0 && (s[i].Type == "" || s[i].Type == string(config.IntField) && fieldType == config.DecimalField):
			s[i].Type = string(fieldType)
		}
	}
	return s
}

// sampleTopic calls visit with the latest records of topic, and then with earlier ones until sample has a column.
func (e *Editor) sampleTopic(
	ctx context.Context, topic string, sample *columnSample, visit func(kafka.Partition, []kafka.Record) error,
) error {
	for _, recordBudget := range append([]int64{initialSampleSize}, backtest.RecordBudgets...) {
		ranges, isComplete, err := backtest.FindRecentRanges(ctx, e.client, topic, recordBudget)
		if err != nil {
			return err
		}
		for _, partition := range slices.SortedFunc(maps.Keys(ranges), kafka.ComparePartitions) {
			visitBatch := func(records []kafka.Record, _ int64) error {
				if recordBudget > initialSampleSize && len(*sample) > 0 {
					return errSampleComplete
				}
				return visit(partition, records)
			}
			err := e.client.ScanBatches(ctx, partition, ranges[partition].Start, ranges[partition].End, visitBatch)
			if errors.Is(err, errSampleComplete) {
				return nil
			} else if err != nil {
				return err
			}
		}
		if isComplete || len(*sample) > 0 {
			break
		}
	}
	return nil
}

// ListTopicFields returns the top-level fields of the latest JSON records of the first user's topic that matches the
// glob pattern.
func (e *Editor) ListTopicFields(ctx context.Context, pattern string) ([]Column, error) {
	topics, err := e.ListTopics(ctx)
	i := slices.IndexFunc(topics, func(topic string) bool {
		matches, _ := path.Match(pattern, topic)
		return matches
	})
	if err != nil || i < 0 {
		return nil, err
	}
	var sample columnSample
	var decoder codec.JSONDecoder
	err = e.sampleTopic(ctx, topics[i], &sample, func(_ kafka.Partition, records []kafka.Record) error {
		for _, record := range records {
			if value, err := decoder.Parse(record.Value); err == nil && value.Kind() == codec.Object {
				sample = sample.withRow(expr.NewDecodedRow(value))
			}
		}
		return nil
	})
	return sample, err
}

// ListTopics returns the cluster's topics, except the internal ones of Tallygate and of Kafka.
func (e *Editor) ListTopics(ctx context.Context) ([]string, error) {
	isExternal := func(topic string) bool { return !e.client.Topics.Contains(topic) && !strings.HasPrefix(topic, "__") }
	return e.client.ListTopics(ctx, isExternal)
}

// ListColumns returns the columns of a published source: from its database's catalog if this process can query that,
// and otherwise from its latest changes and its declared columns.
func (e *Editor) ListColumns(ctx context.Context, sourceName string) ([]Column, error) {
	livePlan, err := e.plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	source := config.Find(livePlan.Topology.Sources, sourceName)
	if source == nil {
		return nil, apierror.NewNotFound("no published source is named %q", sourceName)
	}
	if columns := readCatalogColumns(ctx, livePlan.Topology, source); len(columns) > 0 {
		return columns, nil
	}
	// Without rules, the filter stage only decodes the changes.
	_, decodingPlan, err := plan.NewInMemoryLog(livePlan.Topology.SelectRules(func(*config.Rule) bool { return false }))
	if err != nil {
		return nil, err
	}
	var sample columnSample
	engine := dryrun.NewFilterEngine(decodingPlan, dryrun.Observer{OnChange: func(from *plan.Source, c *change.Change) {
		if from.Name == sourceName && c.After != nil {
			sample = sample.withRow(c.After)
		}
	}})
	filterRecords := func(partition kafka.Partition, records []kafka.Record) error {
		_, err := engine.FilterRecords(ctx, partition, "", records)
		return err
	}
	err = e.sampleTopic(ctx, livePlan.GetInputTopicName(source), &sample, filterRecords)
	for _, declared := range source.Columns {
		if sample.findIndex(declared.Name) < 0 {
			sample = append(sample, Column{declared.Name, declared.Type})
		}
	}
	return sample, err
}

// readCatalogColumns returns nil on any failure, since a console need not have credentials or a route to the database.
func readCatalogColumns(ctx context.Context, topology *config.Topology, source *config.Source) (columns []Column) {
	ctx, cancel := context.WithTimeout(ctx, catalogTimeout)
	defer cancel()
	client := connectors.NewDatabaseClient(topology, nil)
	defer client.Close()
	catalogColumns, _ := client.ListColumns(ctx, source)
	for _, column := range catalogColumns {
		columns = append(columns, Column{column.Name, column.Type})
	}
	return columns
}
