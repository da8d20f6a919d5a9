// Package demo runs every role on the embedded broker, with generated traffic and injected faults.
package demo

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"tallygate/internal/api"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/server"
)

type Demo struct {
	// Files has topology.yaml and the binlog files that it refers to.
	Files fs.FS
	// DataDirectory is relative to the temporary directory.
	DataDirectory string
	// OnNotification receives each notification that reaches the teams' webhook.
	OnNotification func(team string, lines []string, body []byte)
	// Output receives the instructions for the user.
	Output io.Writer
	Log    *slog.Logger
}

// Run runs the demo until ctx ends, in a temporary directory that it then removes.
func (d *Demo) Run(ctx context.Context) error {
	directory, err := os.MkdirTemp("", "tallygate-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(directory)
	webhookListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer webhookListener.Close()
	dataDirectory := filepath.Join(directory, d.DataDirectory)
	broker, err := embedded.Attach(ctx, dataDirectory, true)
	if err != nil {
		return err
	}
	defer broker.Close()
	topology, err := d.extractFiles(directory, webhookListener.Addr().String())
	if err != nil {
		return err
	}
	topology = topology.WithBroker(broker.Address)
	client, err := plan.NewClient(topology, d.Log)
	if err != nil {
		return err
	}
	defer client.Close()

	fmt.Fprintf(d.Output, introduction, topology.Gate.Listen, topology.Console.Listen)
	handler := &webhookHandler{onNotification: d.OnNotification, seenTypes: map[string]bool{}, done: make(chan struct{})}
	process := &server.Server{Config: topology, Client: client, Log: d.Log, DataDirectory: dataDirectory}
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return api.Serve(groupCtx, webhookListener, handler) })
	group.Go(func() error { return process.Run(groupCtx, nil) })
	group.Go(func() error { return produceUsageRecords(groupCtx, topology.Gate.Listen) })
	select {
	case <-handler.done:
		executable, _ := os.Executable()
		fmt.Fprintf(d.Output, nextSteps, directory, executable, topology.Gate.Listen, topology.Console.Listen)
	case <-groupCtx.Done():
	}
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

const introduction = `Tallygate is reading a binlog recorded from MySQL, and a client is sending usage records through the
gate at %s. Both have injected faults. View them in the console, at http://%s/

These notifications reach the teams' webhook:

`

const nextSteps = `
The demo runs until Ctrl-C. Open the console at http://%[4]s/ for the cases, their traces and the rules.
Try this next, in another terminal:

  cd %[1]s; alias tallygate=%[2]s
  tallygate cases list            # then: tallygate cases show ID
  tallygate violations list
  tallygate status
  echo '{"Name": "Service A", "Cost": -1}' | kcat -P -b %[3]s -t usage.records
  curl http://%[4]s/metrics

The rules are in topology.yaml, in that directory.

`

// extractFiles copies d.Files to directory, replaces the ports that are in use, and loads the topology.
func (d *Demo) extractFiles(directory, webhookAddress string) (*config.Topology, error) {
	if err := os.CopyFS(directory, d.Files); err != nil {
		return nil, err
	}
	path := filepath.Join(directory, "topology.yaml")
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	gateAddress := findFreeAddress(9092, 2) // The gate proxies the broker on the next port.
	edited := strings.NewReplacer("127.0.0.1:8099", webhookAddress, "127.0.0.1:9092", gateAddress).Replace(string(text))
	edited += "\nconsole: {listen: \"" + findFreeAddress(8080, 1) + "\"}\n"
	if err := os.WriteFile(path, []byte(edited), 0o600); err != nil {
		return nil, err
	}
	return config.Load(path)
}

// findFreeAddress returns the first loopback address, at or above port, that starts portCount consecutive free ports.
func findFreeAddress(port, portCount int) string {
	formatAddress := func(port int) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(port)) }
	for next := port; next < min(port+portCount, 1<<16); next++ {
		if listener, err := net.Listen("tcp", formatAddress(next)); err != nil {
			port = next + 1
		} else {
			_ = listener.Close()
		}
	}
	return formatAddress(port)
}

// produceUsageRecords sends two invalid records, and then 4 to 11 valid records each second.
func produceUsageRecords(ctx context.Context, gateAddress string) error {
	producer, err := embedded.NewProducer(gateAddress)
	if err != nil {
		return err
	}
	defer producer.Close()
	records := []string{`{"Name": "Service A", "Timestamp": 0}`, `{"Name": "Service B", "Cost": "free"}`}
	for {
		for i := range 4 + rand.IntN(8) {
			const format = `{"Name": "Service %c", "Timestamp": %d, "Cost": 0.02}`
			records = append(records, fmt.Sprintf(format, "AAB"[i%3], time.Now().Unix()))
		}
		for _, record := range records {
			if err := producer.Send(ctx, "usage.records", record); err != nil {
				return err
			}
		}
		records = nil
		if retry.Sleep(ctx, time.Second) != nil {
			return nil
		}
	}
}

const doneDelay = 1500 * time.Millisecond

type webhookHandler struct {
	onNotification func(team string, lines []string, body []byte)

	mu        sync.Mutex
	seenTypes map[string]bool
	// done is closed doneDelay after notifications of an opened case, a resolved case and a violation have arrived.
	done     chan struct{}
	doneOnce sync.Once
}

func (h *webhookHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var message struct {
		Type, Team, Summary string
		Lines               []string
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, kafka.MaxRecordBytes))
	if err != nil || json.Unmarshal(body, &message) != nil {
		http.Error(w, "the request body is not a JSON notification", http.StatusBadRequest)
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.onNotification(message.Team, append([]string{message.Summary}, message.Lines...), body)
	h.seenTypes[message.Type] = true
	if h.seenTypes["case.opened"] && h.seenTypes["case.resolved"] && h.seenTypes["violation"] {
		h.doneOnce.Do(func() { time.AfterFunc(doneDelay, func() { close(h.done) }) })
	}
}
