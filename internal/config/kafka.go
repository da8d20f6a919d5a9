package config

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"time"
)

// Kafka is the cluster that has Tallygate's topics and the users' topics.
type Kafka struct {
	// Brokers are the seed addresses. An entry can hold several, separated by commas. Required.
	Brokers []Secret `yaml:"brokers"`
	// TLS enables TLS to the brokers. `true` trusts the system's certificate authorities.
	TLS *TLS `yaml:"tls"`
	// SASL enables SASL authentication.
	SASL *SASL `yaml:"sasl"`
	// Prefix is the start of the name of each of Tallygate's topics and consumer groups.
	Prefix string `yaml:"prefix" default:"tallygate"`
	// Replication is the replication factor of created topics. The default is the broker count, up to 3.
	Replication int `yaml:"replication"`
}

// WithBroker returns a copy of the topology whose kafka section has only the broker at address.
func (t *Topology) WithBroker(address string) *Topology {
	connected := *t
	connected.Kafka = &Kafka{Brokers: []Secret{Secret(address)}, Prefix: "tallygate"}
	return &connected
}

// TLS names the PEM files of a client. Without CA, the system's roots are used.
type TLS struct {
	// CA is the PEM file of the authority that must have signed the peer's certificate.
	CA string `yaml:"ca"`
	// Cert is the PEM file of the certificate to present.
	Cert string `yaml:"cert"`
	// Key is the PEM file of the private key of `cert`.
	Key string `yaml:"key"`
}

type SASL struct {
	// Mechanism is the SASL mechanism.
	Mechanism string `yaml:"mechanism" default:"plain" enum:"plain,scram-sha-256,scram-sha-512"`
	// Username is the user name.
	Username Secret `yaml:"username"`
	// Password is the password.
	Password Secret `yaml:"password"`
}

var topicNamePattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,249}$`)

func validateTopicName(cursor Cursor, name string) {
	if !topicNamePattern.MatchString(name) {
		cursor.Errorf("%q cannot name a topic: use letters, digits, '.', '_' and '-'", name)
	}
}

func (k *Kafka) validate(cursor Cursor) {
	if k == nil {
		return
	}
	if len(k.Brokers) == 0 {
		cursor.Errorf("brokers is missing; leave out kafka altogether to use the embedded broker")
	}
	validateTopicName(cursor.Descend("prefix"), k.Prefix)
	if k.TLS != nil && (k.TLS.Cert == "") != (k.TLS.Key == "") {
		cursor.Descend("tls").Errorf("cert and key are both needed, or neither")
	}
	if k.SASL != nil && (k.SASL.Username == "" || k.SASL.Password == "") {
		cursor.Descend("sasl").Errorf("username and password are both needed")
	}
}

type Stages struct {
	Filter struct {
		// Partitions is the partition count of the `changes` topic, and so the maximum number of filter workers.
		Partitions int `yaml:"partitions" default:"12"`
	} `yaml:"filter"`
	Map struct {
		// Partitions is the maximum number of map workers.
		Partitions int `yaml:"partitions" default:"12"`
		// Retries are the delays before each retry of a lookup or re-read.
		Retries []Duration `yaml:"retries" default:"[1s, 10s, 1m, 10m]"`
	} `yaml:"map"`
	Match struct {
		// Partitions is the maximum number of match workers.
		Partitions int `yaml:"partitions" default:"12"`
		// Standbys is the number of other workers that replicate each partition's state. It also applies to the map
		// stage if a side has mutable rows from a topic, or calls a lookup.
		Standbys int `yaml:"standbys" default:"1"`
	} `yaml:"match"`
	Alert struct {
		// Partitions is the maximum number of alert workers. It cannot change once it is published.
		Partitions int `yaml:"partitions" default:"3"`
		// Retries are the delays before each retry of a delivery. The default is 1s, 5s, and then 30s repeatedly for
		// about a day.
		Retries []Duration `yaml:"retries"`
	} `yaml:"alert"`
}

// Limits of the stages. maxRetryDelay is well below the retention of a delay topic.
const (
	MaxPartitions = 1024
	maxRetries    = 16
	maxRetryDelay = 24 * time.Hour
)

func (s *Stages) validate(cursor Cursor) {
	for stage, partitions := range map[string]int{
		"filter": s.Filter.Partitions, "map": s.Map.Partitions, "match": s.Match.Partitions, "alert": s.Alert.Partitions,
	} {
		if partitions < 1 || partitions > MaxPartitions {
			cursor.Descend(stage, "partitions").Errorf("must be from 1 to %d, not %d", MaxPartitions, partitions)
		}
	}
	for stage, retries := range map[string][]Duration{"map": s.Map.Retries, "alert": s.Alert.Retries} {
		if len(retries) > maxRetries {
			cursor.Descend(stage, "retries").Errorf("has %d delays; there can be at most %d", len(retries), maxRetries)
		}
		for i, delay := range retries {
			if delay.Duration > maxRetryDelay {
				cursor.Descend(stage, "retries", strconv.Itoa(i)).Errorf("a delay can be at most 24h, not %s", delay)
			}
		}
	}
}

// LoadClientTLS reads the PEM files that files names. It returns nil if files is nil.
func (t *Topology) LoadClientTLS(files *TLS) (*tls.Config, error) {
	if files == nil {
		return nil, nil
	}
	tlsConfig := &tls.Config{MinVersion: tls.VersionTLS12}
	if files.CA != "" {
		pem, err := os.ReadFile(t.ResolvePath(files.CA))
		if err != nil {
			return nil, err
		}
		tlsConfig.RootCAs = x509.NewCertPool()
		if !tlsConfig.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s holds no PEM certificate", files.CA)
		}
	}
	if files.Cert != "" {
		certificate, err := tls.LoadX509KeyPair(t.ResolvePath(files.Cert), t.ResolvePath(files.Key))
		if err != nil {
			return nil, err
		}
		tlsConfig.Certificates = []tls.Certificate{certificate}
	}
	return tlsConfig, nil
}
