package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"tallygate/internal/api"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/topics"
)

func (a *app) loadTopology() (_ *config.Topology, err error) {
	if a.topology == nil {
		a.topology, err = config.Load(a.topologyPath)
	}
	return a.topology, err
}

// newKafkaClient returns a client of the cluster in a.topology. If a.topology has no kafka section, it starts or
// attaches to the data directory's embedded broker, and adds its address to a.topology. If isLongRunning is set,
// other processes can attach to a broker that this one starts.
func (a *app) newKafkaClient(isLongRunning bool) (*topics.Client, error) {
	if a.topology.Kafka == nil {
		broker, err := embedded.Attach(a.cmd.Context(), a.dataDirectory, isLongRunning)
		if err != nil {
			return nil, err
		}
		a.cleanups, a.topology = append(a.cleanups, broker.Close), a.topology.WithBroker(broker.Address)
	}
	client, err := plan.NewClient(a.topology, a.log)
	if err == nil {
		a.cleanups = append(a.cleanups, client.Close)
	}
	return client, err
}

// connectToKafka is like newKafkaClient, but fails without retrying if the cluster is unreachable.
func (a *app) connectToKafka() (*topics.Client, error) {
	client, err := a.newKafkaClient(false)
	if err != nil {
		return nil, err
	}
	return client, client.Ping(a.cmd.Context())
}

// openStore returns a store for the effective plan of the cluster in a.topology, and caches it.
func (a *app) openStore() (*query.Store, error) {
	if a.store != nil {
		return a.store, nil
	}
	client, err := a.connectToKafka()
	if err != nil {
		return nil, err
	}
	plans := plan.NewLog(client, a.topology)
	p, err := plans.FetchEffective(a.cmd.Context())
	if err != nil {
		return nil, err
	}
	a.store = query.NewStore(p.Topology, client.WithTopics(p.Topics), a.log)
	a.store.Plans = plans
	return a.store, nil
}

// newAPIClient returns a client of the console at --server or, without that flag, of a handler in this process. That
// handler connects to Kafka only if requiresKafka is set.
func (a *app) newAPIClient(requiresKafka bool) (*api.Client, error) {
	if a.serverURL != "" {
		if !config.IsWebURL(a.serverURL) { // The error omits the value, which may contain a password.
			return nil, errors.New("--server must be an HTTP or HTTPS URL, such as http://127.0.0.1:8080")
		}
		return api.NewRemoteClient(a.serverURL, os.Getenv("TALLYGATE_TOKEN")), nil
	}
	topology, err := a.loadTopology()
	if err != nil {
		return nil, err
	}
	store := query.NewStore(topology, nil, a.log)
	if requiresKafka {
		if store, err = a.openStore(); err != nil {
			return nil, err
		}
	}
	return api.NewLocalClient(api.NewHandler(store, command.NewService(store, a.dataDirectory), nil)), nil
}

func (a *app) callAPI(path string, request, response any) error {
	ctx := a.cmd.Context()
	client, err := a.newAPIClient(true)
	if err == nil && a.serverURL == "" && api.HasActor(request) {
		ctx, err = a.identifyLocalCaller(ctx)
	}
	if err != nil {
		return err
	}
	return client.Call(ctx, path, request, response)
}

// identifyLocalCaller marks the caller as unauthenticated if the console has accounts, which a local call bypasses.
func (a *app) identifyLocalCaller(ctx context.Context) (context.Context, error) {
	if !a.topology.Console.HasAccounts() {
		if isRequired, err := a.store.RequiresAuthentication(ctx); !isRequired {
			return ctx, err
		}
	}
	a.printNotes("the console has users or tokens, so an action without --server is recorded as " +
		auth.UnauthenticatedName + ".")
	return auth.NewContext(ctx, auth.Principal{Name: auth.UnauthenticatedName, Role: auth.Admin}), nil
}

func readStream[T any](a *app, path string, request any, visit func(T) error) error {
	client, err := a.newAPIClient(true)
	if err != nil {
		return err
	}
	return api.ReadStream(a.cmd.Context(), client, path, request, visit)
}

func collectStream[T any](a *app, path string, request any) (items []T, err error) {
	err = readStream(a, path, request, func(item T) error {
		items = append(items, item)
		return nil
	})
	return items, err
}

// callAndPrintList gets the api.List at path and prints its items, or emptyMessage if it has none.
func callAndPrintList[T any](a *app, path, emptyMessage string, printItems func([]T) error) error {
	var list api.List[T]
	if err := a.callAPI(path, nil, &list); err != nil {
		return err
	}
	if len(list.Items) == 0 {
		fmt.Fprintln(a.stderr, emptyMessage)
	}
	return printItems(list.Items)
}

// callAndPrintItem calls path, and prints the response as a list with one item.
func callAndPrintItem[T any](a *app, path string, request any, printItems func([]T) error) error {
	var item T
	if err := a.callAPI(path, request, &item); err != nil {
		return err
	}
	return printItems([]T{item})
}

// callAndPrintDetail gets path, and prints the response as JSON or with printText.
func callAndPrintDetail[T any](a *app, path string, printText func(*T) error) error {
	var response T
	if err := a.callAPI(path, nil, &response); err != nil {
		return err
	}
	if a.isJSONOutput() {
		return a.printJSON(&response)
	}
	return printText(&response)
}
