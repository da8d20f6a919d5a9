package servers_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestProcessIsKilledWhenParentIsKilled(t *testing.T) {
	const childVariable = "TALLYGATE_TEST_CHILD"
	if os.Getenv(childVariable) != "" {
		cmd := exec.Command("sleep", "600")
		cmd.Stdout = os.Stdout
		grandchild := servers.StartProcess(t, "sleep", cmd)
		fmt.Fprintln(os.Stderr, "started")
		grandchild.Wait(t)
		return
	}

	// reader returns EOF only after both the child and the grandchild have exited.
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	cmd := exec.Command(os.Args[0], "-test.run", t.Name())
	cmd.Env, cmd.Stdout = append(os.Environ(), childVariable+"=1", "TMPDIR="+t.TempDir()), writer
	child := servers.StartProcess(t, "child", cmd)
	writer.Close()
	child.WaitForLog(t, "started")
	child.Kill()

	require.NoError(t, reader.SetReadDeadline(time.Now().Add(servers.DefaultTimeout)))
	_, err = io.ReadAll(reader)
	assert.NoError(t, err)
}

func TestReservedPortRangesAreUsableAndDisjoint(t *testing.T) {
	const portCount = 20
	reserved := map[int]bool{}
	for range 10 {
		first := servers.ReservePorts(t, portCount)
		for port := first; port < first+portCount; port++ {
			require.False(t, reserved[port], "port %d was reserved twice", port)
			reserved[port] = true
			listener, err := net.Listen("tcp", servers.FormatAddress(port))
			require.NoError(t, err)
			listener.Close()
		}
	}
}

func TestRunSeparatesOutputStreamsAndNumbersDecodeExactly(t *testing.T) {
	result := servers.RunCommand(t, exec.Command("sh", "-c", `echo '{"id":9007199254740993}'; echo warning >&2; exit 1`))
	assert.Equal(t, 1, result.ExitCode)
	assert.Equal(t, "warning\n", result.Stderr)
	assert.Equal(t, []map[string]any{{"id": json.Number("9007199254740993")}},
		servers.DecodeJSONLines[map[string]any](t, result.Stdout))
}

func TestWebhookRecordsRequestsAndResponseStatuses(t *testing.T) {
	webhook := servers.StartWebhook(t)
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusOK} {
		webhook.SetStatus(status)
		response, err := http.Post(webhook.URL+"/billing", "text/plain", strings.NewReader(fmt.Sprint("case ", status)))
		require.NoError(t, err)
		response.Body.Close()
		assert.Equal(t, status, response.StatusCode)
	}
	assert.Len(t, webhook.ListRequests("case"), 2)
	request := webhook.WaitForRequest(t, "case", "503")
	assert.Equal(t, "/billing", request.Path)
	assert.Equal(t, http.StatusServiceUnavailable, request.Status)
}
