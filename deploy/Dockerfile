# From the repository's root: docker build -f deploy/Dockerfile -t tallygate .
FROM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN make build GOFLAGS=-trimpath && mkdir -p /image/etc/tallygate /image/var/lib/tallygate && mkdir -m 1777 /image/tmp

FROM scratch
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /image/var/lib /var/lib
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/bin/tallygate /usr/bin/
USER 65532:65532
# Mount topology.yaml in this directory, so that commands need no -f.
WORKDIR /etc/tallygate
EXPOSE 8080 9092
ENTRYPOINT ["/usr/bin/tallygate"]
CMD ["run", "--data=/var/lib/tallygate"]
