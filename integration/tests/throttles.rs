//! Throttles over loopback sockets and OpenSSL.

#[path = "../../tests/support/mod.rs"]
mod support;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslAcceptor, SslConnector, SslMethod};
use openssl::x509::X509;
use support::policies::ALGORITHMS;
use tickgate::{Clock, Limiter, Policy, Throttle, ThrottledIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;

/// The two ends of a TLS session, over a pipe that is small enough to make writes `Pending`.
async fn tls_pair() -> anyhow::Result<(SslStream<DuplexStream>, SslStream<DuplexStream>)> {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&curve)?)?;
    let mut certificate = X509::builder()?;
    certificate.set_pubkey(&key)?;
    certificate.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(1)?)?;
    certificate.sign(&key, MessageDigest::sha256())?;
    let certificate = certificate.build();
    let mut acceptor = SslAcceptor::mozilla_intermediate(SslMethod::tls())?;
    acceptor.set_private_key(&key)?;
    acceptor.set_certificate(&certificate)?;
    let mut connector = SslConnector::builder(SslMethod::tls())?;
    connector.cert_store_mut().add_cert(certificate)?;

    let (near, far) = tokio::io::duplex(2048);
    let mut client = SslStream::new(Ssl::new(connector.build().context())?, near)?;
    let mut server = SslStream::new(Ssl::new(acceptor.build().context())?, far)?;
    tokio::try_join!(
        Pin::new(&mut client).connect(),
        Pin::new(&mut server).accept()
    )?;
    Ok((client, server))
}

#[tokio::test(start_paused = true)]
async fn write_all_over_openssl_arrives_whole_while_a_rival_takes_permits() -> anyhow::Result<()> {
    let data: Vec<u8> = (0..300_000).map(|index| (index % 251) as u8).collect();
    for algorithm in ALGORITHMS {
        let policy = format!("{algorithm} 100000/s").parse()?;
        let limiter = Arc::new(Limiter::with_clock(policy, Clock::tokio()));
        let (client, mut server) = tls_pair().await?;
        let mut client = ThrottledIo::new(client, limiter.clone());
        let mut rival = ThrottledIo::new(tokio::io::sink(), limiter);
        let mut arrived = vec![0; data.len()];
        let read = async {
            for part in arrived.chunks_mut(10_000) {
                sleep(Duration::from_millis(50)).await;
                server.read_exact(part).await?;
            }
            Ok(())
        };
        let write = async {
            tokio::try_join!(biased; client.write_all(&data), rival.write_all(&data), read)
        };
        timeout(Duration::from_secs(10), write).await??;
        assert!(arrived == data, "{algorithm}");
    }
    Ok(())
}

async fn socket_pair(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let near = TcpStream::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    (near, listener.accept().await.unwrap().0)
}

/// Runs 12 busy connections and 20 idle ones under one limit, and returns how many bytes a second
/// arrived on each of the busy ones.
async fn rates_on_sockets(policy: Policy) -> Vec<f64> {
    let limiter = Arc::new(Limiter::new(policy));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (mut tasks, mut counts, mut silent_peers) = (JoinSet::new(), Vec::new(), Vec::new());
    for index in 0..20 {
        let (near, far) = socket_pair(&listener).await;
        let mut idle = ThrottledIo::new(near, limiter.clone());
        let patience = Duration::from_millis([20, 60_000][index % 2]);
        tasks.spawn(
            async move { while timeout(patience, idle.read(&mut [0; 4096])).await.is_err() {} },
        );
        silent_peers.push(far);
    }
    for size in [100, 1500, 65_536] {
        for (throttles_reads, patience) in [(false, 5), (false, 60_000), (true, 5), (true, 60_000)]
        {
            let (near, far) = socket_pair(&listener).await;
            let mut ends = [
                (limiter.clone().into(), size),
                (Throttle::unlimited(), 16_384),
            ];
            ends.rotate_left(throttles_reads.into());
            let [(mut writer, bytes), (mut reader, mut buffer)] = {
                let mut sockets = [near, far].into_iter();
                ends.map(|(limits, size)| {
                    (
                        ThrottledIo::new(sockets.next().unwrap(), limits),
                        vec![0; size],
                    )
                })
            };
            let (patience, count) = (Duration::from_millis(patience), Arc::new(AtomicU64::new(0)));
            counts.push(count.clone());
            tasks.spawn(async move {
                while !matches!(timeout(patience, writer.write(&bytes)).await, Ok(Err(_))) {}
            });
            tasks.spawn(async move {
                loop {
                    match timeout(patience, reader.read(&mut buffer)).await {
                        Ok(Ok(0) | Err(_)) => return,
                        Ok(Ok(bytes)) => _ = count.fetch_add(bytes as u64, Relaxed),
                        Err(_) => {}
                    }
                }
            });
        }
    }
    // The first burst goes to whoever comes first, and is left out.
    sleep(Duration::from_millis(600)).await;
    let start = Instant::now();
    counts.iter().for_each(|count| count.store(0, Relaxed));
    sleep(Duration::from_secs(2)).await;
    let seconds = start.elapsed().as_secs_f64();
    counts
        .iter()
        .map(|count| count.load(Relaxed) as f64 / seconds)
        .collect()
}

/// Sockets need real time, so the margins are wide enough for a busy machine.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn connections_of_mixed_buffers_share_the_whole_rate_evenly() {
    for algorithm in ALGORITHMS {
        let rates = rates_on_sockets(format!("{algorithm} 50000/200ms").parse().unwrap()).await;
        let total: f64 = rates.iter().sum();
        let shares: Vec<_> = rates.iter().map(|rate| rate * 12.0 / total).collect();
        let report = format!("{algorithm}: {total:.0} bytes a second, in shares of {shares:.2?}");
        println!("{report}");
        assert!((150_000.0..=290_000.0).contains(&total), "{report}");
        assert!(
            shares.iter().all(|share| (0.6..=1.4).contains(share)),
            "{report}"
        );
    }
}
