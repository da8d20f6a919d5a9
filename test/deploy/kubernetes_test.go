//go:build real

package deploy_test

import (
	"encoding/json"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/server"
	"tallygate/test/servers"
)

type probe struct{ HTTPGet struct{ Path, Port string } }

// resource has the fields that the test reads, from all resource kinds.
type resource struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     struct {
		Ports    []struct{ Port, TargetPort int }
		Selector json.RawMessage
		Template struct {
			Spec struct {
				Containers []struct {
					Args                          []string
					EnvFrom                       []struct{ SecretRef struct{ Name string } }
					Ports                         []struct{ ContainerPort int }
					VolumeMounts                  []struct{ MountPath string }
					LivenessProbe, ReadinessProbe probe
				}
			}
		}
	}
}

// applyManifests applies deploy/kubernetes to a real API server with no nodes. It returns the stored resources, keyed
// by kind/name.
func applyManifests(t servers.T) map[string]resource {
	binDirectory := servers.FetchCondaPackages(t, "kubernetes-1.34",
		"kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
	etcdURL, peerURL := "http://"+servers.ReserveAddress(t), "http://"+servers.ReserveAddress(t)
	servers.StartProcess(t, "etcd", servers.NewCommand(t, filepath.Join(binDirectory, "etcd"), "--data-dir", t.TempDir(),
		"--listen-client-urls", etcdURL, "--advertise-client-urls", etcdURL,
		"--listen-peer-urls", peerURL, "--initial-advertise-peer-urls", peerURL, "--initial-cluster", "default="+peerURL))
	authority, port := servers.NewCertificateAuthority(t), servers.ReservePorts(t, 1)
	pemPath := servers.WriteFile(t, "server.pem", authority.IssueCertificate(t, "kubernetes"))
	tokenFile := servers.WriteFile(t, "tokens.csv", "secret,test,1,system:masters\n")
	server := servers.StartProcess(t, "kube-apiserver", servers.NewCommand(t, filepath.Join(binDirectory, "kube-apiserver"),
		"--etcd-servers", etcdURL, "--endpoint-reconciler-type", "none",
		"--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--secure-port", strconv.Itoa(port),
		"--tls-cert-file", pemPath, "--tls-private-key-file", pemPath, "--token-auth-file", tokenFile,
		"--service-account-issuer", "test", "--service-account-key-file", pemPath,
		"--service-account-signing-key-file", pemPath))
	home := t.TempDir()
	newKubectlCommand := func(args ...string) *exec.Cmd {
		cmd := servers.NewCommand(t, filepath.Join(binDirectory, "kubectl"), append(args, "--token", "secret",
			"--server", "https://"+servers.FormatAddress(port), "--certificate-authority", authority.CertificatePath)...)
		cmd.Env = []string{"HOME=" + home}
		return cmd
	}
	server.WaitForPort(t, servers.FormatAddress(port))
	server.WaitUntil(t, "the API server to be ready", func() bool {
		return servers.RunCommand(t, newKubectlCommand("get", "--raw", "/readyz")).ExitCode == 0
	})
	// A violation of the namespace's Pod Security level is reported only as a warning.
	stored := runCommand(t, newKubectlCommand("apply", "-k", servers.ResolveRepositoryPath(t, "deploy/kubernetes"),
		"--validate=strict", "--warnings-as-errors", "-o", "json"))
	var list struct{ Items []json.RawMessage }
	require.NoError(t, json.Unmarshal([]byte(stored), &list))
	resources := map[string]resource{}
	for _, item := range list.Items {
		var decoded resource
		require.NoError(t, json.Unmarshal(item, &decoded))
		resources[decoded.Kind+"/"+decoded.Metadata.Name] = decoded
	}
	return resources
}

// readDocumentedSecrets returns the NAME=value entries of each Secret that the deployment guide creates, using values.
func readDocumentedSecrets(t *testing.T, values map[string]string) map[string][]string {
	secrets := map[string][]string{}
	guide := readRepositoryFile(t, "docs/guides/deploy.md")
	for _, command := range regexp.MustCompile(`create secret generic (\w+)(.*)`).FindAllStringSubmatch(guide, -1) {
		for _, key := range regexp.MustCompile(`--from-literal=(\w+)=`).FindAllStringSubmatch(command[2], -1) {
			secrets[command[1]] = append(secrets[command[1]], key[1]+"="+values[key[1]])
		}
	}
	return secrets
}

func TestKubernetesWorkloadsRunAndExportMonitoredMetrics(t *testing.T) {
	t.Parallel()
	var resources map[string]resource
	servers.RunInScope(t, func(t servers.T) { resources = applyManifests(t) })
	webhook := servers.StartWebhook(t)
	secrets := readDocumentedSecrets(t, map[string]string{
		"KAFKA_BROKERS":    kafka.GetBootstrapServers(),
		"SHOP_URL":         "mysql://tallygate:" + mysqlPassword + "@" + mysql.GetAddress(),
		"HOOK_URL":         webhook.URL,
		"CONSOLE_PASSWORD": consolePassword,
		"SESSION_KEY":      "a-key-that-is-long-enough",
	})
	d := newDeployment(t, strings.Replace(resources["ConfigMap/topology"].Data["topology.yaml"], "grace: 5m", "grace: 1s", 1))

	var roles, addresses []string
	var processes []*servers.Process
	for _, workload := range resources {
		for _, container := range workload.Spec.Template.Spec.Containers {
			disruptionBudget := resources["PodDisruptionBudget/"+workload.Metadata.Name]
			require.JSONEq(t, string(workload.Spec.Selector), string(disruptionBudget.Spec.Selector))
			require.Equal(t, parsePort(t, d.original.Console.Listen), container.Ports[0].ContainerPort)
			require.ElementsMatch(t, []struct{ MountPath string }{{workingDirectory}, {stateDirectory}, {"/tmp"}},
				container.VolumeMounts)
			var environment []string
			for _, from := range container.EnvFrom {
				require.Contains(t, secrets, from.SecretRef.Name)
				environment = append(environment, secrets[from.SecretRef.Name]...)
			}
			process, address := d.startContainerCommand(t, environment, container.Args)
			for _, p := range []probe{container.LivenessProbe, container.ReadinessProbe} {
				process.WaitUntil(t, p.HTTPGet.Path, func() bool {
					return getStatusCode(t, http.DefaultClient, "http://"+address+p.HTTPGet.Path) == http.StatusOK
				})
			}
			if workload.Metadata.Name == "console" {
				other, otherAddress := d.startContainerCommand(t, environment, container.Args)
				require.Equal(t, http.StatusOK, getStatusCode(t, logIn(t, address), "http://"+otherAddress+"/api/v1/me"),
					"a session must be valid on every replica")
				other.Kill()
			}
			roles = append(roles, container.Args[1:len(container.Args)-1]...)
			addresses, processes = append(addresses, address), append(processes, process)
		}
	}
	require.ElementsMatch(t, server.Roles, roles)

	for _, port := range d.produceInvalidRecord(t) {
		require.Contains(t, resources["Service/gate"].Spec.Ports, struct{ Port, TargetPort int }{port, port})
	}
	webhook.WaitForRequest(t, "A-2")
	webhook.WaitForRequest(t, "orders")
	checkMonitoring(t, addresses)
	for _, process := range processes {
		require.Zero(t, process.Stop(t))
		require.NotContains(t, process.ReadLog(), "level=ERROR")
	}
}
