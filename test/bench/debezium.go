package main

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

var (
	connectJVMFlags = prependJVMFlags("-Xmx256m")
	// The producer uses the same acks and compression codec as Tallygate's.
	connectSettings = []string{
		"producer.acks=all", "producer.compression.type=snappy", "producer.batch.size=262144", "producer.linger.ms=50",
		"topic.tracking.enable=false",
	}
	debeziumTuning = map[string]string{
		"max.batch.size": "8192", "max.queue.size": "32768", "poll.interval.ms": "10",
		"extended.headers.enabled": "false",
		"snapshot.locking.mode":    "none",
	}
)

// newConnectorFactory returns a function that creates stopped connectors. They share one Kafka Connect worker, which
// starts with the first and runs until parentScope ends, so that its JIT stays warm.
func newConnectorFactory(
	parentScope servers.T, kafka *servers.Kafka, db *servers.MySQL,
) func(name, tables string, extraSettings map[string]string) startFunc {
	getWorker := sync.OnceValue(func() *servers.Connect {
		return servers.StartConnect(parentScope, kafka, connectJVMFlags, connectSettings)
	})
	return func(name, tables string, extraSettings map[string]string) startFunc {
		connect, settings := getWorker(), servers.NewDebeziumConfig(kafka, db, name, tables, false)
		maps.Copy(settings, debeziumTuning)
		maps.Copy(settings, extraSettings)
		sendRequest(parentScope, http.MethodPost, connect.URL+"/connectors",
			map[string]any{"name": name, "config": settings, "initial_state": "STOPPED"})
		url := connect.URL + "/connectors/" + name
		return func(t servers.T) (*servers.Process, func()) {
			sendRequest(t, http.MethodPut, url+"/resume", nil)
			return connect.Process, func() {
				sendRequest(t, http.MethodPut, url+"/stop", nil)
				connect.WaitUntil(t, "the connector to stop", func() bool {
					return strings.Contains(sendRequest(t, http.MethodGet, url+"/status", nil), `"tasks":[]`)
				})
			}
		}
	}
}

func sendRequest(t servers.T, method, url string, body any) string {
	text, err := json.Marshal(body)
	require.NoError(t, err)
	request, err := http.NewRequest(method, url, bytes.NewReader(text))
	require.NoError(t, err)
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	responseBody, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	require.Less(t, response.StatusCode, http.StatusMultipleChoices, "%s %s: %s", method, url, responseBody)
	return string(responseBody)
}
