// Tallygate detects inconsistent financial data within seconds, and notifies the team that owns it.
package main

import (
	"context"
	"embed"
	"os"
	"os/signal"
	"syscall"
	_ "time/tzdata" // Expressions may name time zones, and a container image may lack their database.

	"tallygate/internal/cli"
)

//go:embed topology.yaml examples/demo/binlog.*
var demoFiles embed.FS

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal terminates the process immediately.
	os.Exit(cli.Run(ctx, os.Args[1:], demoFiles, os.Stdout, os.Stderr))
}
