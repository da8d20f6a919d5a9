// Package connectors is the only package that selects a database system. All others use interfaces.
package connectors

import (
	"tallygate/ingest"
	"tallygate/ingest/mysql"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/topics"
)

// Get is the ingest.ConnectorFunc for all supported systems. MySQL's connector also serves MariaDB.
func Get(*config.Database) ingest.Connector { return mysql.Connector{} }

// NewDatabaseClient returns a client for the databases of topology. kafkaClient reads the capture checkpoints for
// Client.WaitForCapture, and may be nil if that is never called.
func NewDatabaseClient(topology *config.Topology, kafkaClient *topics.Client) *database.Client {
	var readPosition database.PositionReader
	if kafkaClient != nil {
		readPosition = ingest.NewPositionReader(kafkaClient)
	}
	return database.NewClient(topology, func(db *config.Database) database.Dialect { return Get(db) }, readPosition)
}
