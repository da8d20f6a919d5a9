package plan

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

// minRetention applies to the topics between the stages, unless a rule's retain is longer.
const minRetention = 30 * 24 * time.Hour

// getRetention returns how long the topics between the stages keep their records.
func getRetention(topology *config.Topology) time.Duration {
	retention := minRetention
	for _, rule := range topology.Rules {
		retention = max(retention, rule.Retain.Duration)
	}
	return retention
}

// NewCatalog returns the topics of topology before any repartitioning. Plan.Topics has the current ones.
func NewCatalog(topology *config.Topology) topics.Catalog {
	return topics.NewCatalog(topics.Layout{
		Prefix:           topology.Kafka.Prefix,
		FilterPartitions: topology.Stages.Filter.Partitions,
		MapPartitions:    topology.Stages.Map.Partitions,
		MatchPartitions:  topology.Stages.Match.Partitions,
		AlertPartitions:  topology.Stages.Alert.Partitions,
		Retention:        getRetention(topology),
	})
}

// NewClient returns a client for the cluster of topology. It opens no connection yet.
func NewClient(topology *config.Topology, log *slog.Logger) (*topics.Client, error) {
	catalog, settings := NewCatalog(topology), topology.Kafka
	options := kafka.Options{ReplicationFactor: settings.Replication, IsTrustedTopic: catalog.Contains, Log: log}
	for _, entry := range settings.Brokers {
		addresses, err := entry.Resolve()
		if err != nil {
			return nil, fmt.Errorf("kafka.brokers: %w", err)
		}
		options.Seeds = append(options.Seeds, strings.Fields(strings.ReplaceAll(addresses, ",", " "))...)
	}
	if len(options.Seeds) == 0 {
		return nil, errors.New("kafka.brokers has no address")
	}
	if settings.TLS != nil {
		options.LoadTLS = func() (*tls.Config, error) { return topology.LoadClientTLS(settings.TLS) }
		if _, err := options.LoadTLS(); err != nil {
			return nil, fmt.Errorf("kafka.tls: %w", err)
		}
	}
	if settings.SASL != nil {
		username, usernameErr := settings.SASL.Username.Resolve()
		password, passwordErr := settings.SASL.Password.Resolve()
		if err := errors.Join(usernameErr, passwordErr); err != nil {
			return nil, fmt.Errorf("kafka.sasl: %w", err)
		}
		options.SASL = &kafka.SASL{Mechanism: settings.SASL.Mechanism, Username: username, Password: password}
	}
	client, err := kafka.NewClient(options)
	if err != nil {
		return nil, fmt.Errorf("kafka.sasl: %w", err)
	}
	return &topics.Client{Client: client, Topics: catalog}, nil
}
