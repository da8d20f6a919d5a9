package proxy

import "github.com/twmb/franz-go/pkg/kmsg"

// needsRewriting reports whether the response to r can contain broker addresses or API versions, and must be decoded.
// Other responses are streamed; streamResponse removes the addresses from fetch responses.
func needsRewriting(r kmsg.Request) bool {
	switch kmsg.Key(r.Key()) {
	case kmsg.ApiVersions, kmsg.Metadata, kmsg.FindCoordinator, kmsg.DescribeCluster, kmsg.ShareAcknowledge:
		return true
	case kmsg.Produce:
		return r.IsFlexible() // The addresses are in a tagged field.
	}
	return false
}

// rewriteResponse replaces the broker's addresses and API versions with the gate's, and reports whether it modified
// response.
func rewriteResponse(
	response kmsg.Response, advertise func(id int32, host string, port int32) (string, int32),
) (changed bool) {
	replace := func(id int32, host *string, port *int32) {
		if id >= 0 && *host != "" { // An error response has a placeholder node.
			*host, *port = advertise(id, *host, *port)
			changed = true
		}
	}
	switch r := response.(type) {
	case *kmsg.ApiVersionsResponse:
		limitVersions(r)
		return true
	case *kmsg.MetadataResponse:
		for i, b := range r.Brokers {
			replace(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.FindCoordinatorResponse:
		replace(r.NodeID, &r.Host, &r.Port)
		for i, b := range r.Coordinators {
			replace(b.NodeID, &r.Coordinators[i].Host, &r.Coordinators[i].Port)
		}
	case *kmsg.DescribeClusterResponse:
		for i, b := range r.Brokers {
			replace(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	// The remaining responses list brokers only after a leader change.
	case *kmsg.ProduceResponse:
		for i, b := range r.Brokers {
			replace(b.NodeID, &r.Brokers[i].Host, &r.Brokers[i].Port)
		}
	case *kmsg.ShareAcknowledgeResponse:
		for i, b := range r.NodeEndpoints {
			replace(b.NodeID, &r.NodeEndpoints[i].Host, &r.NodeEndpoints[i].Port)
		}
	}
	return changed
}

// getMaxVersion returns the highest version of an API that the gate relays. A version that kmsg cannot decode could
// contain unchecked records or broker addresses.
func getMaxVersion(key int16) (version int16, isSupported bool) {
	switch kmsg.Key(key) {
	case kmsg.Produce:
		return 12, true // Version 13 identifies topics by ID, but rules match topic names.
	case kmsg.DescribeQuorum:
		return 1, true // Version 2 lists the controllers' addresses.
	case kmsg.Envelope, kmsg.Vote, kmsg.BeginQuorumEpoch, kmsg.EndQuorumEpoch, kmsg.FetchSnapshot, kmsg.UpdateRaftVoter:
		return 0, false // These are controller APIs, which wrap other requests or contain addresses.
	}
	if req := kmsg.RequestForKey(key); req != nil {
		return req.MaxVersion(), true
	}
	return 0, false
}

// limitVersions restricts r to the versions that both the broker and the gate support. MinVersion is unchanged, because
// clients infer features such as compression from it.
func limitVersions(r *kmsg.ApiVersionsResponse) {
	supported := r.ApiKeys[:0]
	for _, api := range r.ApiKeys {
		if maxVersion, ok := getMaxVersion(api.ApiKey); ok && api.MinVersion <= maxVersion {
			api.MaxVersion = min(api.MaxVersion, maxVersion)
			supported = append(supported, api)
		}
	}
	r.ApiKeys = supported
}
